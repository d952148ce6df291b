-- The functions that `migrate --distribute` creates, with the tables' schema as the search_path.
--
-- Citus sends a call to the worker that has the row `route`, where each statement on one row of
-- that worker is local. So a call whose rows are all there commits on that worker alone. A row
-- that is elsewhere is still written, in two phases.
--
-- Citus plans a statement quickly only if it has one table, no subquery and `id = variable`. Each
-- is planned anew, so the arithmetic is done outside it. Given a generic plan, Citus 13.2.2 also
-- plans anew, and keeps every one of those plans in memory.
-- A write tests the row itself, since a lock taken before it stays behind if the shard moves.

CREATE OR REPLACE FUNCTION idempotency_write(
    route bytea, max_read bigint,
    claim_ids bytea[], claim_tokens bigint[], claim_states bigint[], formats bigint[],
    fingerprints bytea[], key_digests bigint[], methods text[], paths text[],
    lease_ms bigint[], expiry_ms bigint[],
    update_ids bytea[], update_tokens bigint[], update_from_states bigint[], update_max_stored bigint[],
    update_states bigint[], statuses bigint[], responses bytea[], keep_ms bigint[],
    delete_ids bytea[], delete_tokens bigint[], delete_from_states bigint[], delete_max_stored bigint[]
) RETURNS TABLE (
    outcome text, id bytea, format smallint, token bigint, fingerprint bytea, attempt integer,
    state smallint, status smallint, response bytea, response_length integer, lease integer,
    past_expiry integer
) LANGUAGE plpgsql
SET search_path FROM CURRENT SET jit = off SET plan_cache_mode = force_custom_plan SET lock_timeout = 200
AS $$
#variable_conflict use_column
DECLARE
    clock timestamptz := statement_timestamp();
    c record;
    renewal record;
    lease_end timestamptz;
    expiry timestamptz;
BEGIN
    -- Only an insert can wait, so claims go first. Each reads before it inserts, because an insert
    -- would wait behind an open update of the row.
    FOR c IN
        SELECT u.*, clock + u.lease * interval '1 millisecond' AS lease_until,
            clock + u.ttl * interval '1 millisecond' AS expires_at
        FROM unnest(claim_ids, claim_tokens, claim_states, formats, fingerprints, key_digests, methods, paths, lease_ms, expiry_ms)
            AS u (id, token, state, format, fingerprint, key_digest, method, path, lease, ttl)
    LOOP
        SELECT r.format, r.token, r.fingerprint, r.attempt, r.state, r.status,
            CASE WHEN length(r.response) <= max_read THEN r.response END, length(r.response),
            r.lease_until, r.expires_at
        INTO format, token, fingerprint, attempt, state, status, response, response_length, lease_end, expiry
        FROM idempotency_records r WHERE r.id = c.id;

        IF FOUND THEN
            outcome := 'found';
            past_expiry := (expiry <= clock)::integer;
            lease := CASE WHEN state NOT IN (1, 2, 4) THEN 2 WHEN lease_end > clock THEN 0 ELSE 1 END;
            IF lease = 1 THEN
                SELECT l.lease_until, l.last_call INTO renewal
                FROM idempotency_leases l WHERE l.id = c.id AND l.token = idempotency_write.token;
                lease := CASE WHEN renewal.lease_until > clock THEN 0 WHEN renewal.last_call THEN 2 ELSE 1 END;
            END IF;
        ELSE
            outcome := 'claimed';
            INSERT INTO idempotency_records (id, token, state, attempt, format, fingerprint, key_digest,
                method, path, created_at, updated_at, lease_until, expires_at)
            VALUES (c.id, c.token, c.state, 1, c.format, c.fingerprint, c.key_digest,
                c.method, c.path, clock, clock, c.lease_until, c.expires_at)
            ON CONFLICT DO NOTHING;
            CONTINUE WHEN NOT FOUND;
        END IF;
        id := c.id;
        RETURN NEXT;
    END LOOP;

    outcome := 'changed';
    response := NULL;
    fingerprint := NULL;
    -- A deletion has no state.
    FOR c IN
        SELECT u.*, clock + u.keep * interval '1 millisecond' AS keep_until
        FROM unnest(update_ids || delete_ids, update_tokens || delete_tokens,
                update_from_states || delete_from_states, update_max_stored || delete_max_stored,
                update_states, statuses, responses, keep_ms)
            AS u (id, token, from_states, max_stored, state, status, response, keep)
    LOOP
        SELECT r.expires_at INTO expiry FROM idempotency_records r WHERE r.id = c.id FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;

        IF c.state IS NULL THEN
            DELETE FROM idempotency_records r
            WHERE r.id = c.id AND r.token = c.token AND r.state & c.from_states <> 0
                AND COALESCE(length(r.response), 0) <= c.max_stored;
        ELSE
            expiry := GREATEST(expiry - (expiry > '2500-01-01')::integer * interval '8760000 hours', c.keep_until)
                + (c.state IN (2, 32))::integer * interval '8760000 hours';
            UPDATE idempotency_records r
            SET state = c.state, status = NULLIF(c.status, 0), response = c.response,
                updated_at = clock, expires_at = expiry
            WHERE r.id = c.id AND r.token = c.token AND r.state & c.from_states <> 0
                AND COALESCE(length(r.response), 0) <= c.max_stored;
        END IF;
        CONTINUE WHEN NOT FOUND;
        id := c.id;
        RETURN NEXT;
    END LOOP;
END
$$;

-- Renews leases or, if `is_grace`, gives lapsed ones their grace period.
CREATE OR REPLACE FUNCTION idempotency_renew(
    route bytea, ids bytea[], tokens bigint[], lease_ms bigint, is_grace boolean
) RETURNS void LANGUAGE plpgsql
SET search_path FROM CURRENT SET jit = off SET plan_cache_mode = force_custom_plan SET lock_timeout = 200
AS $$
DECLARE
    clock timestamptz := statement_timestamp();
    ends timestamptz := clock + lease_ms * interval '1 millisecond';
    c record;
BEGIN
    FOR c IN SELECT * FROM unnest(ids, tokens) AS u (id, token) LOOP
        PERFORM 1 FROM idempotency_records r
        WHERE r.id = c.id AND r.token = c.token AND r.state IN (1, 2, 4)
            AND (NOT is_grace OR r.lease_until <= clock);
        CONTINUE WHEN NOT FOUND;

        INSERT INTO idempotency_leases AS l (id, token, lease_until, last_call)
        VALUES (c.id, c.token, ends, is_grace)
        ON CONFLICT (id, token) DO UPDATE SET lease_until = excluded.lease_until, last_call = excluded.last_call
        WHERE NOT is_grace OR l.lease_until <= clock AND NOT l.last_call;
    END LOOP;
END
$$;

-- Deletes those of the rows that have expired, and counts them. An open one, which version 0.1
-- wrote, gets its distant expiry.
CREATE OR REPLACE FUNCTION idempotency_sweep(route bytea, ids bytea[], OUT deleted integer, OUT kept integer)
LANGUAGE plpgsql
SET search_path FROM CURRENT SET jit = off SET plan_cache_mode = force_custom_plan SET lock_timeout = 200
AS $$
DECLARE
    clock timestamptz := statement_timestamp();
    picked bytea;
    seen record;
BEGIN
    deleted := 0;
    kept := 0;
    FOREACH picked IN ARRAY ids LOOP
        -- IS TRUE keeps the planner off the index of expiries.
        SELECT r.token, r.state, r.expires_at + interval '8760000 hours' AS distant INTO seen
        FROM idempotency_records r
        WHERE r.id = picked AND (r.expires_at <= clock) IS TRUE
            AND (r.state NOT IN (1, 2, 4) OR r.lease_until <= clock)
        FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;

        IF seen.state IN (1, 2, 4) THEN
            PERFORM 1 FROM idempotency_leases l WHERE l.id = picked AND l.token = seen.token AND l.lease_until > clock;
            CONTINUE WHEN FOUND;
        END IF;

        IF seen.state IN (2, 32) THEN
            UPDATE idempotency_records r SET expires_at = seen.distant
            WHERE r.id = picked AND r.token = seen.token AND r.state = seen.state AND (r.expires_at <= clock) IS TRUE;
            kept := kept + FOUND::integer;
        ELSE
            DELETE FROM idempotency_records r
            WHERE r.id = picked AND r.token = seen.token AND r.state = seen.state AND (r.expires_at <= clock) IS TRUE;
            deleted := deleted + FOUND::integer;
        END IF;
    END LOOP;
END
$$;

-- They have only their caller's rights, so the tables' grants decide who can use them.
-- Citus 13 fails this GRANT in a schema whose name needs quotes, and it is seldom needed.
DO $$
BEGIN
    IF NOT has_function_privilege('public', 'idempotency_write'::regproc, 'EXECUTE') THEN
        GRANT EXECUTE ON FUNCTION idempotency_write, idempotency_renew, idempotency_sweep TO PUBLIC;
    END IF;
END
$$;
