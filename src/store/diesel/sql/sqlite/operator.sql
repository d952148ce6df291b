-- docs/store.md explains the notation, the states and the distant expiry of open rows.
-- Only `details` goes by an index.

-- name: details
SELECT r.id, r.format, r.token, r.fingerprint, r.attempt, r.state, r.status,
    CASE WHEN length(r.response) <= :max_read THEN r.response END AS response,
    length(r.response) AS response_length,
    CASE WHEN r.state IN (1, 2, 4) THEN COALESCE((
        SELECT l.last_call + 2 * (CAST(round((julianday(max(l.lease_until, r.lease_until)) - julianday()) * 86400000) AS INTEGER))
        FROM idempotency_leases l WHERE l.id = r.id AND l.token = r.token
    ), 2 * (CAST(round((julianday(r.lease_until) - julianday()) * 86400000) AS INTEGER))) END AS packed_lease,
    CASE WHEN r.expires_at <= strftime('%Y-%m-%d %H:%M:%f') THEN 1 ELSE 0 END AS past_expiry,
    r.key_digest, r.method, r.path,
    CAST(round((julianday(r.created_at) - 2440587.5) * 86400000) AS INTEGER) AS created_ms,
    CAST(round((julianday(r.updated_at) - 2440587.5) * 86400000) AS INTEGER) AS updated_ms,
    CAST(round((julianday(r.lease_until) - 2440587.5) * 86400000) AS INTEGER) AS lease_until_ms,
    CAST(round((julianday(r.expires_at) - 2440587.5) * 86400000) AS INTEGER) AS expires_ms
FROM idempotency_records r
WHERE r.id IN (:ids);

-- name: key_digests
SELECT id, key_digest FROM idempotency_records;

-- name: abandoned_ids
SELECT r.id FROM idempotency_records r
WHERE (r.state IN (2, 32) OR r.state IN (1, 16) AND r.expires_at > strftime('%Y-%m-%d %H:%M:%f'))
    AND (r.state NOT IN (1, 2, 4) OR r.lease_until <= strftime('%Y-%m-%d %H:%M:%f') AND (
        SELECT 1 FROM idempotency_leases l
        WHERE l.id = r.id AND l.token = r.token AND l.lease_until > strftime('%Y-%m-%d %H:%M:%f')) IS NULL)
ORDER BY r.created_at
LIMIT :max_rows;

-- name: open_ids
SELECT r.id FROM idempotency_records r
WHERE r.id > :after AND r.state IN (2, 32)
    AND (r.state NOT IN (1, 2, 4) OR r.lease_until <= strftime('%Y-%m-%d %H:%M:%f') AND (
        SELECT 1 FROM idempotency_leases l
        WHERE l.id = r.id AND l.token = r.token AND l.lease_until > strftime('%Y-%m-%d %H:%M:%f')) IS NULL)
ORDER BY r.id
LIMIT :max_rows;

-- name: count_by_kind
SELECT
    CASE WHEN NOT (r.state NOT IN (1, 2, 4) OR r.lease_until <= strftime('%Y-%m-%d %H:%M:%f') AND (
             SELECT 1 FROM idempotency_leases l
             WHERE l.id = r.id AND l.token = r.token AND l.lease_until > strftime('%Y-%m-%d %H:%M:%f')) IS NULL) THEN 'running'
         WHEN r.state IN (2, 32) THEN 'waiting'
         WHEN r.expires_at <= strftime('%Y-%m-%d %H:%M:%f') THEN 'expired'
         WHEN r.state IN (1, 16) THEN 'abandoned'
         WHEN r.state = 128 THEN 'released'
         ELSE 'recorded'
    END AS kind,
    COUNT(*) AS total,
    CAST(round((julianday(strftime('%Y-%m-%d %H:%M:%f')) - 2440587.5) * 86400000) AS INTEGER)
        - CAST(round((julianday(MIN(r.expires_at)) - 2440587.5) * 86400000) AS INTEGER) AS overdue_ms
FROM idempotency_records r
GROUP BY kind;

-- name: count_expired
SELECT COUNT(*) AS total FROM idempotency_records r
WHERE r.expires_at <= strftime('%Y-%m-%d %H:%M:%f') AND r.state NOT IN (2, 32)
    AND (r.state NOT IN (1, 2, 4) OR r.lease_until <= strftime('%Y-%m-%d %H:%M:%f') AND (
        SELECT 1 FROM idempotency_leases l
        WHERE l.id = r.id AND l.token = r.token AND l.lease_until > strftime('%Y-%m-%d %H:%M:%f')) IS NULL);

-- name: table_bytes
SELECT page_count * page_size AS total FROM pragma_page_count, pragma_page_size;

-- name: probe_insert
-- With probe_write, these need every privilege that the store does. Their id is random.
INSERT INTO idempotency_records SELECT * FROM idempotency_records WHERE id = :id;

-- name: probe_update
UPDATE idempotency_records SET state = 0 WHERE id = :id;

-- name: probe_lease_insert
-- It writes a row, because only such a commit waits for a synchronous standby.
INSERT INTO idempotency_leases (id, token, lease_until, last_call)
VALUES (:id, 0, strftime('%Y-%m-%d %H:%M:%f'), FALSE);

-- name: probe_lease_update
UPDATE idempotency_leases SET token = 0 WHERE id = :id;

-- name: probe_lease_delete
DELETE FROM idempotency_leases WHERE id = :id;
