-- docs/store.md explains the notation, the states and the distant expiry of open rows.

-- name: sweep
DELETE FROM idempotency_records WHERE rowid IN (
    SELECT r.rowid FROM idempotency_records r
    WHERE r.expires_at <= strftime('%Y-%m-%d %H:%M:%f') AND r.state NOT IN (2, 32)
        AND (r.state NOT IN (1, 2, 4) OR r.lease_until <= strftime('%Y-%m-%d %H:%M:%f') AND (
            SELECT 1 FROM idempotency_leases l
            WHERE l.id = r.id AND l.token = r.token AND l.lease_until > strftime('%Y-%m-%d %H:%M:%f')) IS NULL)
    ORDER BY r.expires_at
    LIMIT :max_rows
);

-- name: keep_open
-- An open row that an older replica wrote gets its distant expiry here.
UPDATE idempotency_records SET expires_at = strftime('%Y-%m-%d %H:%M:%f', expires_at, '+365000 days')
WHERE expires_at <= strftime('%Y-%m-%d %H:%M:%f') AND state IN (2, 32);

-- name: restore_expiry
-- An older replica or binary that answers an open row leaves its distant expiry in place.
UPDATE idempotency_records
SET expires_at = strftime('%Y-%m-%d %H:%M:%f', max(julianday(expires_at, '-365000 days'), julianday('now', '+1 hour')))
WHERE expires_at > '2500-01-01' AND state NOT IN (2, 32);

-- name: sweep_leases
DELETE FROM idempotency_leases
WHERE lease_until <= strftime('%Y-%m-%d %H:%M:%f') AND (
    SELECT 1 FROM idempotency_records r
    WHERE r.id = idempotency_leases.id AND r.token = idempotency_leases.token AND r.state IN (1, 2, 4)
) IS NULL;

-- name: count_open
SELECT COUNT(*) AS total FROM idempotency_records r
WHERE r.expires_at > '2500-01-01' AND r.state IN (2, 32)
    AND (r.state NOT IN (1, 2, 4) OR r.lease_until <= strftime('%Y-%m-%d %H:%M:%f') AND (
        SELECT 1 FROM idempotency_leases l
        WHERE l.id = r.id AND l.token = r.token AND l.lease_until > strftime('%Y-%m-%d %H:%M:%f')) IS NULL);
