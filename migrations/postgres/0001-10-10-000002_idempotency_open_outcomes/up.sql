-- Safe to run twice, and beside running replicas: it rewrites no table and blocks no request.
-- From here on, `state` can also be 128: released, with its fingerprint kept.

-- New pages leave a tenth free, and an answer stays in its row while the two fit in a page.
ALTER TABLE idempotency_records SET (fillfactor = 90, toast_tuple_target = 8160);

DO $migration$
DECLARE
    home text := (SELECT relnamespace::regnamespace FROM pg_class WHERE oid = 'idempotency_records'::regclass);
    gateway name;
BEGIN
    -- Records an answer inside the application's transaction. It raises if the claim is lost, so
    -- a COMMIT can follow in the same message. It names the table's schema, because the
    -- application chooses the search_path.
    EXECUTE format(
        'CREATE OR REPLACE FUNCTION %s.idempotency_record(
            claim_id bytea, claim_token bigint, from_states bigint, max_stored bigint,
            new_state bigint, new_status bigint, new_response bytea, keep_ms bigint
        ) RETURNS void LANGUAGE plpgsql SECURITY INVOKER AS %L',
        home,
        format($function$
DECLARE
    found_attempt integer;
    clock timestamptz := statement_timestamp();
    keep_until timestamptz := clock + keep_ms * interval '1 millisecond';
    idle_ms integer := LEAST(GREATEST(keep_ms, 2000), 2147483647);
    idle_limit text := current_setting('idle_in_transaction_session_timeout');
BEGIN
    -- The row stays locked until the transaction ends, which a frozen application never does.
    IF idle_limit = '0' OR idle_limit::interval > idle_ms * interval '1 millisecond' THEN
        idle_limit := set_config('idle_in_transaction_session_timeout', idle_ms::text, TRUE);
    END IF;

    -- An upsert finds its row with no plan to go stale, and with no predicate lock, which under
    -- SERIALIZABLE would cover other keys too. If the row is gone, the exception undoes the insert.
    INSERT INTO %s.idempotency_records AS r (id, attempt, token, key_digest, format, state,
        fingerprint, method, path, created_at, updated_at, lease_until, expires_at)
    VALUES (claim_id, 0, 0, 0, 0, 0, '', '', '', clock, clock, clock, clock)
    ON CONFLICT (id) DO UPDATE
    SET state = new_state, status = NULLIF(new_status, 0), response = new_response, updated_at = clock,
        -- In UTC, since Citus lets no update depend on the session's time zone.
        expires_at = (GREATEST(
            (r.expires_at AT TIME ZONE 'UTC') - (r.expires_at > '2500-01-01')::integer * interval '8760000 hours',
            keep_until AT TIME ZONE 'UTC'
        ) + (new_state IN (2, 32))::integer * interval '8760000 hours') AT TIME ZONE 'UTC'
    WHERE r.token = claim_token AND r.state & from_states <> 0
        AND COALESCE(length(r.response), 0) <= max_stored
    RETURNING r.attempt INTO found_attempt;

    IF COALESCE(found_attempt, 0) = 0 THEN
        RAISE EXCEPTION 'idempotency claim is not held';
    END IF;
END
$function$, home)
    );
    -- The function has only its caller's rights, so the table's grants decide who can use it.
    -- Citus 13 fails this GRANT in a schema whose name needs quotes, and it is seldom needed.
    IF NOT has_function_privilege('public', (home || '.idempotency_record')::regproc, 'EXECUTE') THEN
        EXECUTE format('GRANT EXECUTE ON FUNCTION %s.idempotency_record TO PUBLIC', home);
    END IF;

    -- Supabase grants every new table to the roles of its HTTP gateway.
    FOR gateway IN SELECT rolname FROM pg_roles WHERE rolname IN ('anon', 'authenticated') LOOP
        EXECUTE format(
            'REVOKE ALL ON idempotency_records, idempotency_leases, idempotency_migrations FROM %I',
            gateway
        );
    END LOOP;
END
$migration$;

-- While a record's outcome is open, its expiry lies 365,000 days further out.
UPDATE idempotency_records SET expires_at = expires_at + interval '8760000 hours'
WHERE state IN (2, 32) AND expires_at < '2500-01-01';

INSERT INTO idempotency_migrations (version) VALUES (2) ON CONFLICT DO NOTHING;
