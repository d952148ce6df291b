DROP TABLE IF EXISTS idempotency_leases;
DROP TABLE IF EXISTS idempotency_records;
DROP TABLE IF EXISTS idempotency_migrations;
