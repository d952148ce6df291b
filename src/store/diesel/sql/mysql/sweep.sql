-- docs/store.md explains the notation, the states and the distant expiry of open rows.

-- name: pick_expired
SELECT r.id FROM idempotency_records r FORCE INDEX (idempotency_records_expires_at_idx)
WHERE r.expires_at <= UTC_TIMESTAMP(6)
    AND (r.state NOT IN (1, 2, 4) OR r.lease_until <= UTC_TIMESTAMP(6) AND (
        SELECT 1 FROM idempotency_leases l
        WHERE l.id = r.id AND l.token = r.token AND l.lease_until > UTC_TIMESTAMP(6)) IS NULL)
ORDER BY r.expires_at
LIMIT :max_rows;

-- name: lock_expired
-- By the primary key, as every other writer locks, so that none can deadlock with it.
SELECT r.id FROM idempotency_records r FORCE INDEX (PRIMARY)
WHERE r.id IN (:ids) AND r.expires_at <= UTC_TIMESTAMP(6)
    AND (r.state NOT IN (1, 2, 4) OR r.lease_until <= UTC_TIMESTAMP(6) AND (
        SELECT 1 FROM idempotency_leases l
        WHERE l.id = r.id AND l.token = r.token AND l.lease_until > UTC_TIMESTAMP(6)) IS NULL)
FOR UPDATE SKIP LOCKED;

-- name: delete_locked
-- Naming a column that no index has keeps MariaDB from scanning, and waiting for locks.
DELETE r FROM idempotency_records r FORCE INDEX (PRIMARY)
WHERE r.id IN (:ids) AND r.state NOT IN (2, 32);

-- name: keep_open
-- An open row that an older replica wrote gets its distant expiry here.
UPDATE idempotency_records FORCE INDEX (PRIMARY) SET expires_at = expires_at + INTERVAL 365000 DAY
WHERE id IN (:ids) AND state IN (2, 32);

-- name: restore_expiry
-- An older replica or binary that answers an open row leaves its distant expiry in place.
-- The inner query takes no locks, so this waits for no open row.
UPDATE (
    SELECT id FROM idempotency_records WHERE expires_at > '2500-01-01' AND state NOT IN (2, 32) LIMIT 1000
) closed STRAIGHT_JOIN idempotency_records r ON r.id = closed.id
SET r.expires_at = GREATEST(r.expires_at - INTERVAL 365000 DAY, UTC_TIMESTAMP(6) + INTERVAL 1 HOUR)
WHERE r.expires_at > '2500-01-01' AND r.state NOT IN (2, 32);

-- name: sweep_leases
DELETE FROM idempotency_leases
WHERE lease_until <= UTC_TIMESTAMP(6) AND (
    SELECT 1 FROM idempotency_records r
    WHERE r.id = idempotency_leases.id AND r.token = idempotency_leases.token AND r.state IN (1, 2, 4)
) IS NULL;

-- name: count_open
SELECT COUNT(*) AS total FROM idempotency_records r
WHERE r.expires_at > '2500-01-01' AND r.state IN (2, 32)
    AND (r.state NOT IN (1, 2, 4) OR r.lease_until <= UTC_TIMESTAMP(6) AND (
        SELECT 1 FROM idempotency_leases l
        WHERE l.id = r.id AND l.token = r.token AND l.lease_until > UTC_TIMESTAMP(6)) IS NULL);
