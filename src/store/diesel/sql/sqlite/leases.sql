-- docs/store.md explains the notation, the states and the distant expiry of open rows.
-- Tokens are random, so a list of ids and a list of tokens pair up as well as a list of pairs.

-- name: renew
INSERT INTO idempotency_leases (id, token, lease_until, last_call)
SELECT r.id, r.token, strftime('%Y-%m-%d %H:%M:%f', julianday() + :lease_ms / 86400000.0), FALSE
FROM idempotency_records r
WHERE r.id IN (:ids) AND r.token IN (:tokens) AND r.state IN (1, 2, 4)
ORDER BY r.id
ON CONFLICT (id, token) DO UPDATE SET lease_until = excluded.lease_until, last_call = FALSE;

-- name: last_call
INSERT INTO idempotency_leases (id, token, lease_until, last_call)
SELECT r.id, r.token, strftime('%Y-%m-%d %H:%M:%f', julianday() + :lease_ms / 86400000.0), TRUE
FROM idempotency_records r
WHERE r.id IN (:ids) AND r.token IN (:tokens) AND r.state IN (1, 2, 4)
    AND r.lease_until <= strftime('%Y-%m-%d %H:%M:%f')
ORDER BY r.id
ON CONFLICT (id, token) DO UPDATE SET lease_until = excluded.lease_until, last_call = TRUE
WHERE idempotency_leases.lease_until <= strftime('%Y-%m-%d %H:%M:%f') AND NOT idempotency_leases.last_call;

-- name: held
SELECT r.token
FROM idempotency_records r
WHERE r.id IN (:ids) AND r.token IN (:tokens) AND r.state IN (1, 2, 4);
