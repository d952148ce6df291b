-- docs/store.md explains the notation, the states and the distant expiry of open rows.
-- Tokens are random, so a list of ids and a list of tokens pair up as well as a list of pairs.

-- name: renew
INSERT INTO idempotency_leases (id, token, lease_until, last_call)
SELECT r.id, r.token, UTC_TIMESTAMP(6) + INTERVAL (:lease_ms * 1000) MICROSECOND, FALSE
FROM idempotency_records r
WHERE r.id IN (:ids) AND r.token IN (:tokens) AND r.state IN (1, 2, 4)
ORDER BY r.id
ON DUPLICATE KEY UPDATE lease_until = UTC_TIMESTAMP(6) + INTERVAL (:lease_ms * 1000) MICROSECOND, last_call = FALSE;

-- name: commit_barrier
-- An expired lease under a token that no record has. The sweep deletes it.
INSERT INTO idempotency_leases (id, token, lease_until, last_call)
VALUES (:id, :token, UTC_TIMESTAMP(6), FALSE);

-- name: last_call
INSERT INTO idempotency_leases (id, token, lease_until, last_call)
SELECT r.id, r.token, UTC_TIMESTAMP(6) + INTERVAL (:lease_ms * 1000) MICROSECOND, TRUE
FROM idempotency_records r
WHERE r.id IN (:ids) AND r.token IN (:tokens) AND r.state IN (1, 2, 4)
    AND r.lease_until <= UTC_TIMESTAMP(6)
ORDER BY r.id
ON DUPLICATE KEY UPDATE
    lease_until = IF(idempotency_leases.lease_until <= UTC_TIMESTAMP(6) AND NOT idempotency_leases.last_call,
        UTC_TIMESTAMP(6) + INTERVAL (:lease_ms * 1000) MICROSECOND, idempotency_leases.lease_until),
    -- An assignment sees those before it, so this one cannot test the condition again.
    last_call = idempotency_leases.last_call
        OR idempotency_leases.lease_until = UTC_TIMESTAMP(6) + INTERVAL (:lease_ms * 1000) MICROSECOND;

-- name: held
SELECT r.token
FROM idempotency_records r
WHERE r.id IN (:ids) AND r.token IN (:tokens) AND r.state IN (1, 2, 4);
