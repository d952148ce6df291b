-- docs/store.md explains the notation, the states and the distant expiry of open rows.
-- Only `details` goes by an index.

-- name: details
SELECT r.id, r.format, r.token, r.fingerprint, r.attempt, r.state, r.status,
    CASE WHEN length(r.response) <= :max_read THEN r.response END AS response,
    length(r.response) AS response_length,
    CASE WHEN r.state IN (1, 2, 4) THEN COALESCE((
        SELECT l.last_call::integer + 2 * (ceil(extract(epoch FROM GREATEST(l.lease_until, r.lease_until) - statement_timestamp()) * 1000)::bigint)
        FROM /*schema*/idempotency_leases l WHERE l.id = r.id AND l.token = r.token
    ), 2 * (ceil(extract(epoch FROM r.lease_until - statement_timestamp()) * 1000)::bigint)) END AS packed_lease,
    CASE WHEN r.expires_at <= statement_timestamp() THEN 1 ELSE 0 END AS past_expiry,
    r.key_digest, r.method, r.path,
    floor(extract(epoch FROM r.created_at) * 1000)::bigint AS created_ms,
    floor(extract(epoch FROM r.updated_at) * 1000)::bigint AS updated_ms,
    floor(extract(epoch FROM r.lease_until) * 1000)::bigint AS lease_until_ms,
    floor(extract(epoch FROM r.expires_at) * 1000)::bigint AS expires_ms
FROM /*schema*/idempotency_records r
WHERE r.id = ANY (:ids);

-- name: key_digests
SELECT id, key_digest FROM /*schema*/idempotency_records;

-- name: abandoned_ids
SELECT r.id FROM /*schema*/idempotency_records r
WHERE (r.state IN (2, 32) OR r.state IN (1, 16) AND r.expires_at > statement_timestamp())
    AND (r.state NOT IN (1, 2, 4) OR r.lease_until <= statement_timestamp() AND (
        SELECT 1 FROM /*schema*/idempotency_leases l
        WHERE l.id = r.id AND l.token = r.token AND l.lease_until > statement_timestamp()) IS NULL)
ORDER BY r.created_at
LIMIT :max_rows;

-- name: open_ids
SELECT r.id FROM /*schema*/idempotency_records r
WHERE r.id > :after AND r.state IN (2, 32)
    AND (r.state NOT IN (1, 2, 4) OR r.lease_until <= statement_timestamp() AND (
        SELECT 1 FROM /*schema*/idempotency_leases l
        WHERE l.id = r.id AND l.token = r.token AND l.lease_until > statement_timestamp()) IS NULL)
ORDER BY r.id
LIMIT :max_rows;

-- name: count_by_kind
SELECT
    CASE WHEN NOT (r.state NOT IN (1, 2, 4) OR r.lease_until <= statement_timestamp() AND (
             SELECT 1 FROM /*schema*/idempotency_leases l
             WHERE l.id = r.id AND l.token = r.token AND l.lease_until > statement_timestamp()) IS NULL) THEN 'running'
         WHEN r.state IN (2, 32) THEN 'waiting'
         WHEN r.expires_at <= statement_timestamp() THEN 'expired'
         WHEN r.state IN (1, 16) THEN 'abandoned'
         WHEN r.state = 128 THEN 'released'
         ELSE 'recorded'
    END AS kind,
    COUNT(*) AS total,
    floor(extract(epoch FROM statement_timestamp()) * 1000)::bigint
        - floor(extract(epoch FROM MIN(r.expires_at)) * 1000)::bigint AS overdue_ms
FROM /*schema*/idempotency_records r
GROUP BY kind;

-- name: count_expired
SELECT COUNT(*) AS total FROM /*schema*/idempotency_records r
WHERE r.expires_at <= statement_timestamp() AND r.state NOT IN (2, 32)
    AND (r.state NOT IN (1, 2, 4) OR r.lease_until <= statement_timestamp() AND (
        SELECT 1 FROM /*schema*/idempotency_leases l
        WHERE l.id = r.id AND l.token = r.token AND l.lease_until > statement_timestamp()) IS NULL);

-- name: table_bytes
SELECT pg_total_relation_size(pg_typeof(NULL::/*schema*/idempotency_records)::text::regclass) AS total;

-- name: probe_insert
-- With probe_write, these need every privilege that the store does. Their id is random.
INSERT INTO /*schema*/idempotency_records SELECT * FROM /*schema*/idempotency_records WHERE id = :id;

-- name: probe_update
UPDATE /*schema*/idempotency_records SET state = 0 WHERE id = :id;

-- name: probe_lease_insert
-- It writes a row, because only such a commit waits for a synchronous standby.
INSERT INTO /*schema*/idempotency_leases (id, token, lease_until, last_call)
VALUES (:id, 0, statement_timestamp(), FALSE);

-- name: probe_lease_update
UPDATE /*schema*/idempotency_leases SET token = 0 WHERE id = :id;

-- name: probe_lease_delete
DELETE FROM /*schema*/idempotency_leases WHERE id = :id;
