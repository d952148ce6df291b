-- docs/store.md explains the notation, the states and the distant expiry of open rows.

-- name: sweep
-- Resuming at the last expiry spares each step the index entries of those before it.
-- An open row that version 0.1 wrote gets its distant expiry here.
WITH picked AS MATERIALIZED (
    SELECT r.ctid AS address, r.expires_at, r.state IN (2, 32) AS is_open
    FROM /*schema*/idempotency_records r
    WHERE r.expires_at >= timestamptz 'epoch' + :resume_ms * interval '1 millisecond'
        AND r.expires_at <= statement_timestamp()
        AND (r.state NOT IN (1, 2, 4) OR r.lease_until <= statement_timestamp() AND (
            SELECT 1 FROM /*schema*/idempotency_leases l
            WHERE l.id = r.id AND l.token = r.token AND l.lease_until > statement_timestamp()) IS NULL)
        AND (r.xmax = 0 OR EXISTS (
            SELECT FROM /*schema*/idempotency_records k WHERE k.id = r.id FOR UPDATE SKIP LOCKED))
    ORDER BY r.expires_at
    LIMIT :max_rows
), deleted AS (
    -- The row may have changed since it was picked. IS TRUE keeps the planner on the addresses.
    DELETE FROM /*schema*/idempotency_records r
    WHERE r.ctid = ANY (ARRAY(SELECT address FROM picked WHERE NOT is_open))
        AND (r.expires_at <= statement_timestamp() AND r.state NOT IN (2, 32)) IS TRUE
        AND (r.state NOT IN (1, 2, 4) OR r.lease_until <= statement_timestamp() AND (
            SELECT 1 FROM /*schema*/idempotency_leases l
            WHERE l.id = r.id AND l.token = r.token AND l.lease_until > statement_timestamp()) IS NULL)
    RETURNING 1
), kept AS (
    UPDATE /*schema*/idempotency_records r SET expires_at = r.expires_at + interval '8760000 hours'
    WHERE r.ctid = ANY (ARRAY(SELECT address FROM picked WHERE is_open))
        AND (r.expires_at <= statement_timestamp() AND r.state IN (2, 32)) IS TRUE
)
SELECT (SELECT count(*) FROM deleted) AS deleted, count(*) AS picked,
    floor(extract(epoch FROM max(expires_at)) * 1000)::bigint AS resume_ms, txid_current() AS commits
FROM picked;

-- name: restore_expiry
-- A replica or binary of 0.1 that answers an open row leaves its distant expiry in place.
UPDATE /*schema*/idempotency_records
SET expires_at = GREATEST(expires_at - interval '8760000 hours', statement_timestamp() + interval '1 hour')
WHERE expires_at > '2500-01-01' AND state NOT IN (2, 32);

-- name: sweep_leases
DELETE FROM /*schema*/idempotency_leases
WHERE lease_until <= statement_timestamp() AND (
    SELECT 1 FROM /*schema*/idempotency_records r
    WHERE r.id = idempotency_leases.id AND r.token = idempotency_leases.token AND r.state IN (1, 2, 4)
) IS NULL;

-- name: count_open
SELECT COUNT(*) AS total FROM /*schema*/idempotency_records r
WHERE r.expires_at > '2500-01-01' AND r.state IN (2, 32)
    AND (r.state NOT IN (1, 2, 4) OR r.lease_until <= statement_timestamp() AND (
        SELECT 1 FROM /*schema*/idempotency_leases l
        WHERE l.id = r.id AND l.token = r.token AND l.lease_until > statement_timestamp()) IS NULL);
