-- docs/store.md explains the notation, the states and the distant expiry of open rows.

-- name: read
-- `packed_lease` is twice the lease's remaining milliseconds, plus 1 for a grace period, so that
-- one subquery returns both.
SELECT r.id, r.format, r.token, r.fingerprint, r.attempt, r.state, r.status,
    CASE WHEN length(r.response) <= :max_read THEN r.response END AS response,
    length(r.response) AS response_length,
    CASE WHEN r.state IN (1, 2, 4) THEN COALESCE((
        SELECT l.last_call + 2 * (CAST(round((julianday(max(l.lease_until, r.lease_until)) - julianday()) * 86400000) AS INTEGER))
        FROM idempotency_leases l WHERE l.id = r.id AND l.token = r.token
    ), 2 * (CAST(round((julianday(r.lease_until) - julianday()) * 86400000) AS INTEGER))) END AS packed_lease,
    CASE WHEN r.expires_at <= strftime('%Y-%m-%d %H:%M:%f') THEN 1 ELSE 0 END AS past_expiry
FROM idempotency_records r
WHERE r.id IN (:ids);

-- name: insert
INSERT INTO idempotency_records (id, token, state, attempt, format, fingerprint, key_digest, method, path,
    created_at, updated_at, lease_until, expires_at)
VALUES (:id, :token, :state, 1, :format, :fingerprint, :key_digest, :method, :path,
    strftime('%Y-%m-%d %H:%M:%f'), strftime('%Y-%m-%d %H:%M:%f'),
    strftime('%Y-%m-%d %H:%M:%f', julianday() + :lease_ms / 86400000.0),
    strftime('%Y-%m-%d %H:%M:%f', julianday() + :expiry_ms / 86400000.0));

-- name: update
-- Also runs on the application's connection, in its transaction.
UPDATE idempotency_records
SET state = :state, status = NULLIF(:status, 0), response = :response,
    updated_at = strftime('%Y-%m-%d %H:%M:%f'),
    expires_at = strftime('%Y-%m-%d %H:%M:%f', max(
        julianday(expires_at) - (expires_at > '2500-01-01') * 365000,
        julianday() + :keep_ms / 86400000.0
    ) + (:state IN (2, 32)) * 365000)
WHERE id = :id AND token = :token AND (state & :from_states) <> 0
    AND COALESCE(length(response), 0) <= :max_stored;

-- name: delete
DELETE FROM idempotency_records
WHERE id = :id AND token = :token AND (state & :from_states) <> 0
    AND COALESCE(length(response), 0) <= :max_stored;

-- name: take_over
UPDATE idempotency_records AS r
SET token = :token, state = :state, attempt = :attempt, format = :format, fingerprint = :fingerprint,
    key_digest = :key_digest, method = :method, path = :path, status = NULL, response = :response,
    created_at = strftime('%Y-%m-%d %H:%M:%f'), updated_at = strftime('%Y-%m-%d %H:%M:%f'),
    lease_until = strftime('%Y-%m-%d %H:%M:%f', julianday() + :lease_ms / 86400000.0),
    expires_at = strftime('%Y-%m-%d %H:%M:%f', julianday() + :expiry_ms / 86400000.0)
WHERE r.id = :id AND r.token = :seen_token AND r.state = :seen_state
    AND COALESCE(length(r.response), 0) <= :max_stored
    AND (r.state NOT IN (1, 2, 4) OR r.lease_until <= strftime('%Y-%m-%d %H:%M:%f') AND (
        SELECT 1 FROM idempotency_leases l
        WHERE l.id = r.id AND l.token = r.token AND l.lease_until > strftime('%Y-%m-%d %H:%M:%f')) IS NULL);
