-- Once the tables are distributed, each of these replaces PostgreSQL's statement of the same name.
-- docs/store.md explains the notation, and functions.sql has the functions.

-- name: write_batch
SELECT * FROM /*schema*/idempotency_write(
    (:claim_ids || :update_ids || :delete_ids)[1], :max_read,
    :claim_ids, :claim_tokens, :claim_states, :formats, :fingerprints, :key_digests, :methods, :paths,
    :lease_ms, :expiry_ms,
    :update_ids, :update_tokens, :update_from_states, :update_max_stored,
    :update_states, :statuses, :responses, :keep_ms,
    :delete_ids, :delete_tokens, :delete_from_states, :delete_max_stored);

-- name: read
-- Without `l.id = ANY (:ids)`, Citus would query every shard, and fail while any worker is down.
SELECT r.id, r.format, r.token, r.fingerprint, r.attempt, r.state, r.status,
    CASE WHEN length(r.response) <= :max_read THEN r.response END AS response,
    length(r.response) AS response_length,
    CASE WHEN r.state IN (1, 2, 4) THEN COALESCE((
        SELECT l.last_call::integer + 2 * (ceil(extract(epoch FROM GREATEST(l.lease_until, r.lease_until) - statement_timestamp()) * 1000)::bigint)
        FROM /*schema*/idempotency_leases l WHERE l.id = r.id AND l.token = r.token AND l.id = ANY (:ids)
    ), 2 * (ceil(extract(epoch FROM r.lease_until - statement_timestamp()) * 1000)::bigint)) END AS packed_lease,
    CASE WHEN r.expires_at <= statement_timestamp() THEN 1 ELSE 0 END AS past_expiry
FROM /*schema*/idempotency_records r
WHERE r.id = ANY (:ids);

-- name: renew
SELECT /*schema*/idempotency_renew((:ids)[1], :ids, :tokens, :lease_ms, FALSE);

-- name: last_call
SELECT /*schema*/idempotency_renew((:ids)[1], :ids, :tokens, :lease_ms, TRUE);

-- name: take_over
-- Citus sends a statement whole to one shard if each of its tables has `id = :id`.
UPDATE /*schema*/idempotency_records AS r
SET token = :token, state = :state, attempt = :attempt, format = :format, fingerprint = :fingerprint,
    key_digest = :key_digest, method = :method, path = :path, status = NULL, response = :response,
    created_at = statement_timestamp(), updated_at = statement_timestamp(),
    lease_until = statement_timestamp() + :lease_ms * interval '1 millisecond',
    expires_at = statement_timestamp() + :expiry_ms * interval '1 millisecond'
WHERE r.id = :id AND r.token = :seen_token AND r.state = :seen_state
    AND COALESCE(length(r.response), 0) <= :max_stored
    AND (r.state NOT IN (1, 2, 4) OR r.lease_until <= statement_timestamp() AND NOT EXISTS (
        SELECT 1 FROM /*schema*/idempotency_leases l
        WHERE l.id = :id AND l.token = :seen_token AND l.lease_until > statement_timestamp()))
    AND EXISTS (SELECT 1 FROM /*schema*/idempotency_records k WHERE k.id = :id FOR UPDATE SKIP LOCKED);

-- name: sweep_window
-- Each shard sends as many rows as a LIMIT asks for. So the next 100 expiries are used to guess
-- the time by which :max_rows more have expired, and `expired_ids` stops there.
SELECT floor(extract(epoch FROM statement_timestamp()) * 1000)::bigint AS now_ms,
    CASE WHEN count(*) = 100 THEN
        floor(extract(epoch FROM max(expires_at) + (max(expires_at) - min(expires_at)) * (:max_rows / 100)) * 1000)::bigint
    END AS last_ms
FROM (
    SELECT expires_at FROM /*schema*/idempotency_records
    WHERE expires_at >= timestamptz 'epoch' + :resume_ms * interval '1 millisecond'
        AND expires_at <= statement_timestamp()
    ORDER BY expires_at
    LIMIT 100
) sample;

-- name: expired_ids
SELECT r.id, r.expires_at, floor(extract(epoch FROM r.expires_at) * 1000)::bigint AS expires_ms
FROM /*schema*/idempotency_records r
WHERE r.expires_at >= timestamptz 'epoch' + :resume_ms * interval '1 millisecond'
    AND r.expires_at < timestamptz 'epoch' + (:last_ms + 1) * interval '1 millisecond'
    AND r.expires_at <= statement_timestamp()
    AND (r.state NOT IN (1, 2, 4) OR r.lease_until <= statement_timestamp() AND (
        SELECT 1 FROM /*schema*/idempotency_leases l
        WHERE l.id = r.id AND l.token = r.token AND l.lease_until > statement_timestamp()) IS NULL)
ORDER BY r.expires_at
LIMIT :max_rows;

-- name: sweep_closed
-- A row that is neither held nor open has no lease to look at, and is seldom locked.
DELETE FROM /*schema*/idempotency_records
WHERE expires_at >= timestamptz 'epoch' + :resume_ms * interval '1 millisecond'
    AND expires_at < timestamptz 'epoch' + :until_ms * interval '1 millisecond'
    AND expires_at <= statement_timestamp() AND state NOT IN (1, 2, 4, 32)
RETURNING id;

-- name: sweep
SELECT * FROM /*schema*/idempotency_sweep((:ids)[1], :ids);

-- name: restore_expiry
-- In UTC, since Citus lets no update depend on the session's time zone.
UPDATE /*schema*/idempotency_records
SET expires_at = GREATEST(
    ((expires_at AT TIME ZONE 'UTC') - interval '8760000 hours') AT TIME ZONE 'UTC',
    statement_timestamp() + interval '1 hour')
WHERE expires_at > '2500-01-01' AND state NOT IN (2, 32);

-- name: table_bytes
SELECT citus_total_relation_size(pg_typeof(NULL::/*schema*/idempotency_records)::text::regclass) AS total;

-- name: probe_write
-- The probes go to no shard, so that a worker that is down makes no replica unready.
DELETE FROM /*schema*/idempotency_records WHERE FALSE;

-- name: probe_insert
INSERT INTO /*schema*/idempotency_records SELECT * FROM /*schema*/idempotency_records WHERE FALSE;

-- name: probe_update
UPDATE /*schema*/idempotency_records SET state = 0 WHERE FALSE;

-- name: probe_lease_insert
INSERT INTO /*schema*/idempotency_leases SELECT * FROM /*schema*/idempotency_leases WHERE FALSE;

-- name: probe_lease_update
UPDATE /*schema*/idempotency_leases SET token = 0 WHERE FALSE;

-- name: probe_lease_delete
DELETE FROM /*schema*/idempotency_leases WHERE FALSE;
