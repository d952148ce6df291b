// @generated automatically by Diesel CLI.

diesel::table! {
    idempotency_leases (id, token) {
        token -> Int8,
        lease_until -> Timestamptz,
        last_call -> Bool,
        id -> Bytea,
    }
}

diesel::table! {
    idempotency_migrations (version) {
        version -> Int4,
    }
}

diesel::table! {
    idempotency_records (id) {
        token -> Int8,
        key_digest -> Int8,
        created_at -> Timestamptz,
        updated_at -> Timestamptz,
        lease_until -> Timestamptz,
        expires_at -> Timestamptz,
        attempt -> Int4,
        format -> Int2,
        state -> Int2,
        status -> Nullable<Int2>,
        id -> Bytea,
        fingerprint -> Bytea,
        method -> Text,
        path -> Text,
        response -> Nullable<Bytea>,
    }
}

diesel::allow_tables_to_appear_in_same_query!(
    idempotency_leases,
    idempotency_migrations,
    idempotency_records,
);
