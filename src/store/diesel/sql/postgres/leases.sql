-- docs/store.md explains the notation, the states and the distant expiry of open rows.
-- Tokens are random, so a list of ids and a list of tokens pair up as well as a list of pairs.

-- name: renew
INSERT INTO /*schema*/idempotency_leases (id, token, lease_until, last_call)
SELECT r.id, r.token, statement_timestamp() + :lease_ms * interval '1 millisecond', FALSE
FROM /*schema*/idempotency_records r
WHERE r.id = ANY (:ids) AND r.token = ANY (:tokens) AND r.state IN (1, 2, 4)
ORDER BY r.id
ON CONFLICT (id, token) DO UPDATE SET lease_until = excluded.lease_until, last_call = FALSE;

-- name: commit_barrier
-- An expired lease under a token that no record has. The sweep deletes it.
INSERT INTO /*schema*/idempotency_leases (id, token, lease_until, last_call)
VALUES (:id, :token, statement_timestamp(), FALSE);

-- name: last_call
INSERT INTO /*schema*/idempotency_leases (id, token, lease_until, last_call)
SELECT r.id, r.token, statement_timestamp() + :lease_ms * interval '1 millisecond', TRUE
FROM /*schema*/idempotency_records r
WHERE r.id = ANY (:ids) AND r.token = ANY (:tokens) AND r.state IN (1, 2, 4)
    AND r.lease_until <= statement_timestamp()
ORDER BY r.id
ON CONFLICT (id, token) DO UPDATE SET lease_until = excluded.lease_until, last_call = TRUE
WHERE idempotency_leases.lease_until <= statement_timestamp() AND NOT idempotency_leases.last_call;

-- name: held
SELECT r.token
FROM /*schema*/idempotency_records r
WHERE r.id = ANY (:ids) AND r.token = ANY (:tokens) AND r.state IN (1, 2, 4);
