-- docs/store.md explains the notation, the states and the distant expiry of open rows.

-- name: read
-- `packed_lease` is twice the lease's remaining milliseconds, plus 1 for a grace period, so that
-- one subquery returns both.
SELECT r.id, r.format, r.token, r.fingerprint, r.attempt, r.state, r.status,
    CASE WHEN length(r.response) <= :max_read THEN r.response END AS response,
    length(r.response) AS response_length,
    CASE WHEN r.state IN (1, 2, 4) THEN COALESCE((
        SELECT l.last_call + 2 * ((TIMESTAMPDIFF(MICROSECOND, UTC_TIMESTAMP(6), GREATEST(l.lease_until, r.lease_until)) + 999) DIV 1000)
        FROM idempotency_leases l WHERE l.id = r.id AND l.token = r.token
    ), 2 * ((TIMESTAMPDIFF(MICROSECOND, UTC_TIMESTAMP(6), r.lease_until) + 999) DIV 1000)) END AS packed_lease,
    CASE WHEN r.expires_at <= UTC_TIMESTAMP(6) THEN 1 ELSE 0 END AS past_expiry
FROM idempotency_records r
WHERE r.id IN (:ids);

-- name: insert_all
-- The three `_all` statements commit by themselves, and write all of their :count rows or none.
-- A list has an item for each row, and `ELT(FIELD(id, :ids), :list)` is the item for this one. A
-- join with a table of the values would copy the responses to a temporary table on disk.
-- A last item x'' keeps MySQL from taking bytes for UTF-8.
-- Here the inner query takes no locks. An insert of an id that exists would wait for its row.
INSERT INTO idempotency_records (id, token, state, attempt, format, fingerprint, key_digest, method, path,
    created_at, updated_at, lease_until, expires_at)
WITH RECURSIVE claims (n) AS (
    SELECT 1 FROM DUAL WHERE NOT EXISTS (
        SELECT 1 FROM idempotency_records FORCE INDEX (PRIMARY) WHERE id IN (:ids) AND state <> 0)
    UNION ALL SELECT n + 1 FROM claims WHERE n < :count
)
SELECT ELT(n, :ids, x''), ELT(n, :tokens), ELT(n, :states), 1, ELT(n, :formats), ELT(n, :fingerprints, x''),
    ELT(n, :key_digests), ELT(n, :methods), ELT(n, :paths),
    UTC_TIMESTAMP(6), UTC_TIMESTAMP(6),
    UTC_TIMESTAMP(6) + INTERVAL (CAST(ELT(n, :lease_ms) AS SIGNED) * 1000) MICROSECOND,
    UTC_TIMESTAMP(6) + INTERVAL (CAST(ELT(n, :expiry_ms) AS SIGNED) * 1000) MICROSECOND
FROM claims;

-- name: update_all
-- The inner query runs once, and locks the rows. MariaDB locks the first row before it, so there
-- the statement must fail rather than wait. An assignment sees those before it.
/*M! SET STATEMENT innodb_lock_wait_timeout = 0 FOR */
UPDATE idempotency_records FORCE INDEX (PRIMARY)
SET state = ELT(FIELD(id, :ids), :states),
    status = NULLIF(CAST(ELT(FIELD(id, :ids), :statuses) AS SIGNED), 0),
    response = ELT(FIELD(id, :ids), :responses, x''),
    updated_at = UTC_TIMESTAMP(6),
    expires_at = GREATEST(
        IF(expires_at > '2500-01-01', expires_at - INTERVAL 365000 DAY, expires_at),
        UTC_TIMESTAMP(6) + INTERVAL (CAST(ELT(FIELD(id, :ids), :keep_ms) AS SIGNED) * 1000) MICROSECOND
    ) + INTERVAL IF(state IN (2, 32), 365000, 0) DAY
WHERE id IN (:ids) AND :count = (SELECT total FROM (
    SELECT COUNT(*) AS total FROM idempotency_records FORCE INDEX (PRIMARY)
    WHERE id IN (:ids) AND token = CAST(ELT(FIELD(id, :ids), :tokens) AS SIGNED)
        AND (state & CAST(ELT(FIELD(id, :ids), :from_states) AS SIGNED)) <> 0
        AND COALESCE(length(response), 0) <= CAST(ELT(FIELD(id, :ids), :max_stored) AS SIGNED)
    FOR UPDATE SKIP LOCKED) ready);

-- name: delete_all
/*M! SET STATEMENT innodb_lock_wait_timeout = 0 FOR */
DELETE r FROM idempotency_records r FORCE INDEX (PRIMARY)
WHERE r.id IN (:ids) AND r.state <> 0 AND :count = (SELECT total FROM (
    SELECT COUNT(*) AS total FROM idempotency_records FORCE INDEX (PRIMARY)
    WHERE id IN (:ids) AND token = CAST(ELT(FIELD(id, :ids), :tokens) AS SIGNED)
        AND (state & CAST(ELT(FIELD(id, :ids), :from_states) AS SIGNED)) <> 0
        AND COALESCE(length(response), 0) <= CAST(ELT(FIELD(id, :ids), :max_stored) AS SIGNED)
    FOR UPDATE SKIP LOCKED) ready);

-- name: update
-- Runs on the application's connection, in its transaction.
UPDATE idempotency_records
SET state = :state, status = NULLIF(:status, 0), response = :response,
    updated_at = UTC_TIMESTAMP(6),
    expires_at = GREATEST(
        IF(expires_at > '2500-01-01', expires_at - INTERVAL 365000 DAY, expires_at),
        UTC_TIMESTAMP(6) + INTERVAL (:keep_ms * 1000) MICROSECOND
    ) + INTERVAL IF(:state IN (2, 32), 365000, 0) DAY
WHERE id = :id AND token = :token AND (state & :from_states) <> 0
    AND COALESCE(length(response), 0) <= :max_stored;

-- name: try_lock
-- Naming a column that no index has keeps MariaDB from scanning another index.
SELECT id FROM idempotency_records FORCE INDEX (PRIMARY)
WHERE id IN (:ids) AND state <> 0
FOR UPDATE SKIP LOCKED;

-- name: take_over
UPDATE idempotency_records AS r
SET token = :token, state = :state, attempt = :attempt, format = :format, fingerprint = :fingerprint,
    key_digest = :key_digest, method = :method, path = :path, status = NULL, response = :response,
    created_at = UTC_TIMESTAMP(6), updated_at = UTC_TIMESTAMP(6),
    lease_until = UTC_TIMESTAMP(6) + INTERVAL (:lease_ms * 1000) MICROSECOND,
    expires_at = UTC_TIMESTAMP(6) + INTERVAL (:expiry_ms * 1000) MICROSECOND
WHERE r.id = :id AND r.token = :seen_token AND r.state = :seen_state
    AND COALESCE(length(r.response), 0) <= :max_stored
    AND (r.state NOT IN (1, 2, 4) OR r.lease_until <= UTC_TIMESTAMP(6) AND (
        SELECT 1 FROM idempotency_leases l
        WHERE l.id = r.id AND l.token = r.token AND l.lease_until > UTC_TIMESTAMP(6)) IS NULL);
