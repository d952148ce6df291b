-- Follows functions.sql, in the same transaction. A table that is distributed already is left as it is.

-- Citus locks no row of a shard that has several copies.
SET LOCAL citus.shard_replication_factor = 1;

-- Copying takes a weak lock and emptying a strong one, and a batch between them would deadlock.
-- Requests queue behind the wait, so it is short and is tried again.
SET LOCAL lock_timeout = 200;
LOCK TABLE idempotency_records, idempotency_leases, idempotency_migrations;
SET LOCAL lock_timeout = 0;

-- functions.sql says why.
ALTER FUNCTION idempotency_record SET plan_cache_mode = force_custom_plan;

DO $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_dist_partition WHERE logicalrelid = 'idempotency_records'::regclass AND partmethod = 'h') THEN
        -- In a group of their own, so that they are balanced by their own size.
        PERFORM create_distributed_table('idempotency_records', 'id', colocate_with => 'none');
        PERFORM truncate_local_data_after_distributing_table('idempotency_records');
    END IF;
    IF NOT EXISTS (SELECT FROM pg_dist_partition WHERE logicalrelid = 'idempotency_leases'::regclass AND partmethod = 'h') THEN
        PERFORM create_distributed_table('idempotency_leases', 'id', colocate_with => 'idempotency_records');
        PERFORM truncate_local_data_after_distributing_table('idempotency_leases');
    END IF;
    -- Every node needs the version, since a store may connect to any.
    IF NOT EXISTS (SELECT FROM pg_dist_partition WHERE logicalrelid = 'idempotency_migrations'::regclass AND repmodel = 't') THEN
        PERFORM create_reference_table('idempotency_migrations');
    END IF;

    PERFORM create_distributed_function('idempotency_record'::regproc);
    PERFORM create_distributed_function('idempotency_write'::regproc, 'route', colocate_with => 'idempotency_records');
    PERFORM create_distributed_function('idempotency_renew'::regproc, 'route', colocate_with => 'idempotency_records');
    PERFORM create_distributed_function('idempotency_sweep'::regproc, 'route', colocate_with => 'idempotency_records');
END
$$;
