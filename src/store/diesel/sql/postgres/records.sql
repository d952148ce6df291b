-- docs/store.md explains the notation, the states and the distant expiry of open rows.

-- name: read
-- `packed_lease` is twice the lease's remaining milliseconds, plus 1 for a grace period, so that
-- one subquery returns both.
SELECT r.id, r.format, r.token, r.fingerprint, r.attempt, r.state, r.status,
    CASE WHEN length(r.response) <= :max_read THEN r.response END AS response,
    length(r.response) AS response_length,
    CASE WHEN r.state IN (1, 2, 4) THEN COALESCE((
        SELECT l.last_call::integer + 2 * (ceil(extract(epoch FROM GREATEST(l.lease_until, r.lease_until) - statement_timestamp()) * 1000)::bigint)
        FROM /*schema*/idempotency_leases l WHERE l.id = r.id AND l.token = r.token
    ), 2 * (ceil(extract(epoch FROM r.lease_until - statement_timestamp()) * 1000)::bigint)) END AS packed_lease,
    CASE WHEN r.expires_at <= statement_timestamp() THEN 1 ELSE 0 END AS past_expiry
FROM /*schema*/idempotency_records r
WHERE r.id = ANY (:ids);

-- name: write_batch
-- Each parameter but :max_read is an array with an element for each claim, update or deletion.
-- * Reading comes first, because an insert would wait behind an open update of the row.
-- * Only an insert can wait, so its result is read, and so it is run, before any row is held.
-- * Given a plain `r.id = c.id`, the planner may walk the whole index of a table that it thinks
--   is empty.
-- * A row that nobody has touched (xmax = 0) needs no lock, which would cost a WAL record.
WITH found AS MATERIALIZED (
    SELECT r.id, r.format, r.token, r.fingerprint, r.attempt, r.state, r.status,
        CASE WHEN length(r.response) <= :max_read THEN r.response END AS response,
        length(r.response) AS response_length,
        CASE WHEN r.state IN (1, 2, 4) THEN COALESCE((
            SELECT l.last_call::integer + 2 * (ceil(extract(epoch FROM GREATEST(l.lease_until, r.lease_until) - statement_timestamp()) * 1000)::bigint)
            FROM /*schema*/idempotency_leases l WHERE l.id = r.id AND l.token = r.token
        ), 2 * (ceil(extract(epoch FROM r.lease_until - statement_timestamp()) * 1000)::bigint)) END AS packed_lease,
        CASE WHEN r.expires_at <= statement_timestamp() THEN 1 ELSE 0 END AS past_expiry
    FROM /*schema*/idempotency_records r
    WHERE r.id = ANY (:claim_ids)
), inserted AS (
    INSERT INTO /*schema*/idempotency_records (id, token, state, attempt, format, fingerprint, key_digest, method, path,
        created_at, updated_at, lease_until, expires_at)
    SELECT c.id, c.token, c.state, 1, c.format, c.fingerprint, c.key_digest, c.method, c.path,
        statement_timestamp(), statement_timestamp(),
        statement_timestamp() + c.lease_ms * interval '1 millisecond',
        statement_timestamp() + c.expiry_ms * interval '1 millisecond'
    FROM (
        SELECT unnest(:claim_ids) AS id, unnest(:claim_tokens) AS token, unnest(:claim_states) AS state,
            unnest(:formats) AS format, unnest(:fingerprints) AS fingerprint,
            unnest(:key_digests) AS key_digest, unnest(:methods) AS method, unnest(:paths) AS path,
            unnest(:lease_ms) AS lease_ms, unnest(:expiry_ms) AS expiry_ms
    ) c
    WHERE c.id <> ALL (ARRAY(SELECT id FROM found))
    ON CONFLICT DO NOTHING
    RETURNING id
), updated AS (
    UPDATE /*schema*/idempotency_records r
    SET state = c.state, status = NULLIF(c.status, 0), response = c.response,
        updated_at = statement_timestamp(),
        expires_at = GREATEST(
            r.expires_at - (r.expires_at > '2500-01-01')::integer * interval '8760000 hours',
            statement_timestamp() + c.keep_ms * interval '1 millisecond'
        ) + (c.state IN (2, 32))::integer * interval '8760000 hours'
    FROM (
        SELECT unnest(:update_ids) AS id, unnest(:update_tokens) AS token,
            unnest(:update_from_states) AS from_states, unnest(:update_max_stored) AS max_stored,
            unnest(:update_states) AS state, unnest(:statuses) AS status,
            unnest(:responses) AS response, unnest(:keep_ms) AS keep_ms
    ) c
    WHERE r.id = ANY (ARRAY[c.id]) AND r.token = c.token AND r.state & c.from_states <> 0
        AND COALESCE(length(r.response), 0) <= c.max_stored
        AND (r.xmax = 0 OR EXISTS (
            SELECT FROM /*schema*/idempotency_records k WHERE k.id = r.id FOR UPDATE SKIP LOCKED))
    RETURNING r.id
), deleted AS (
    DELETE FROM /*schema*/idempotency_records r
    USING (
        SELECT unnest(:delete_ids) AS id, unnest(:delete_tokens) AS token,
            unnest(:delete_from_states) AS from_states, unnest(:delete_max_stored) AS max_stored
    ) c
    WHERE r.id = ANY (ARRAY[c.id]) AND r.token = c.token AND r.state & c.from_states <> 0
        AND COALESCE(length(r.response), 0) <= c.max_stored
        AND (r.xmax = 0 OR EXISTS (
            SELECT FROM /*schema*/idempotency_records k WHERE k.id = r.id FOR UPDATE SKIP LOCKED))
    RETURNING r.id
)
SELECT 'found' AS outcome, * FROM found
UNION ALL SELECT 'claimed', id, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL FROM inserted
UNION ALL SELECT 'changed', id, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL FROM updated
UNION ALL SELECT 'changed', id, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL FROM deleted;

-- name: claim_one
-- write_batch for a lone claim. Starting a plan over arrays is a fifth of what one row costs.
WITH found AS MATERIALIZED (
    SELECT r.id, r.format, r.token, r.fingerprint, r.attempt, r.state, r.status,
        CASE WHEN length(r.response) <= :max_read THEN r.response END AS response,
        length(r.response) AS response_length,
        CASE WHEN r.state IN (1, 2, 4) THEN COALESCE((
            SELECT l.last_call::integer + 2 * (ceil(extract(epoch FROM GREATEST(l.lease_until, r.lease_until) - statement_timestamp()) * 1000)::bigint)
            FROM /*schema*/idempotency_leases l WHERE l.id = r.id AND l.token = r.token
        ), 2 * (ceil(extract(epoch FROM r.lease_until - statement_timestamp()) * 1000)::bigint)) END AS packed_lease,
        CASE WHEN r.expires_at <= statement_timestamp() THEN 1 ELSE 0 END AS past_expiry
    FROM /*schema*/idempotency_records r
    WHERE r.id = :id
), inserted AS (
    INSERT INTO /*schema*/idempotency_records (id, token, state, attempt, format, fingerprint, key_digest, method, path,
        created_at, updated_at, lease_until, expires_at)
    SELECT :id, :token, :state, 1, :format, :fingerprint, :key_digest, :method, :path,
        statement_timestamp(), statement_timestamp(),
        statement_timestamp() + :lease_ms * interval '1 millisecond',
        statement_timestamp() + :expiry_ms * interval '1 millisecond'
    WHERE NOT EXISTS (SELECT FROM found)
    ON CONFLICT DO NOTHING
    RETURNING id
)
SELECT 'found' AS outcome, * FROM found
UNION ALL SELECT 'claimed', id, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL FROM inserted;

-- name: update_one
-- write_batch for a lone update.
UPDATE /*schema*/idempotency_records r
SET state = :state, status = NULLIF(:status, 0), response = :response,
    updated_at = statement_timestamp(),
    expires_at = GREATEST(
        r.expires_at - (r.expires_at > '2500-01-01')::integer * interval '8760000 hours',
        statement_timestamp() + :keep_ms * interval '1 millisecond'
    ) + (:state IN (2, 32))::integer * interval '8760000 hours'
WHERE r.id = ANY (ARRAY[:id]) AND r.token = :token AND r.state & :from_states <> 0
    AND COALESCE(length(r.response), 0) <= :max_stored
    AND (r.xmax = 0 OR EXISTS (
        SELECT FROM /*schema*/idempotency_records k WHERE k.id = r.id FOR UPDATE SKIP LOCKED))
RETURNING 'changed' AS outcome, r.id;

-- name: update_in_transaction
-- Runs on the application's connection. The second migration has the function.
SELECT /*schema*/idempotency_record(:id, :token, :from_states, :max_stored, :state, :status, :response, :keep_ms);

-- name: take_over
UPDATE /*schema*/idempotency_records AS r
SET token = :token, state = :state, attempt = :attempt, format = :format, fingerprint = :fingerprint,
    key_digest = :key_digest, method = :method, path = :path, status = NULL, response = :response,
    created_at = statement_timestamp(), updated_at = statement_timestamp(),
    lease_until = statement_timestamp() + :lease_ms * interval '1 millisecond',
    expires_at = statement_timestamp() + :expiry_ms * interval '1 millisecond'
WHERE r.id = :id AND r.token = :seen_token AND r.state = :seen_state
    AND COALESCE(length(r.response), 0) <= :max_stored
    AND (r.state NOT IN (1, 2, 4) OR r.lease_until <= statement_timestamp() AND (
        SELECT 1 FROM /*schema*/idempotency_leases l
        WHERE l.id = r.id AND l.token = r.token AND l.lease_until > statement_timestamp()) IS NULL)
    AND (r.xmax = 0 OR EXISTS (
        SELECT FROM /*schema*/idempotency_records k WHERE k.id = r.id FOR UPDATE SKIP LOCKED));
