-- Records with an open outcome keep their distant expiry, and revoked grants stay revoked.
DROP FUNCTION IF EXISTS idempotency_record;
ALTER TABLE idempotency_records SET (fillfactor = 30), RESET (toast_tuple_target);
DELETE FROM idempotency_migrations WHERE version = 2;
