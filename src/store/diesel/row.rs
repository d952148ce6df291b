//! Result rows, read by column name whatever the database's column types are.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use diesel::{QueryResult, result::Error, row::Field};
use diesel_async::AsyncConnectionCore;
use futures_util::TryStreamExt;

use super::{
    errors::unreadable,
    statement::{Binds, Statement},
};
use crate::store::{Record, RecordId, State, StoreError};

#[derive(Debug)]
pub(super) enum Cell {
    Null,
    Int(i64),
    Bytes(Bytes),
}

/// A backend whose values can be read.
pub(super) trait Reads: Binds {
    fn cell(value: Self::RawValue<'_>) -> diesel::deserialize::Result<Cell>;
}

/// The column names that the rows of one result share.
pub(super) type Names = Option<Arc<[String]>>;

/// Takes the rows of a result, one by one.
pub(super) type EachRow<'a> = &'a mut (dyn FnMut(Row) + Send);

#[derive(Debug)]
pub(super) struct Row {
    names: Arc<[String]>,
    cells: Vec<Cell>,
}

/// Reads a result to its end, since a commit can fail after the last row.
pub(super) async fn stream<C: AsyncConnectionCore<Backend: Reads>>(
    connection: &mut C,
    statement: Statement<'_>,
    each: EachRow<'_>,
) -> QueryResult<()> {
    let mut names = None;
    let rows = connection.load(statement).await?;
    rows.try_for_each(|row| std::future::ready(Row::new(&row, &mut names).map(&mut *each))).await
}

impl Row {
    pub(super) fn new<'a, DB: Reads>(
        row: &impl diesel::row::Row<'a, DB>,
        names: &mut Names,
    ) -> QueryResult<Self> {
        let fields = || (0..row.field_count()).filter_map(|index| row.get(index));
        let names = names.get_or_insert_with(|| {
            fields().map(|field| field.field_name().unwrap_or_default().to_owned()).collect()
        });
        let mut cells = Vec::with_capacity(names.len());
        for field in fields() {
            let cell = field.value().map_or(Ok(Cell::Null), DB::cell);
            cells.push(cell.map_err(Error::DeserializationError)?);
        }
        Ok(Self { names: Arc::clone(names), cells })
    }

    fn cell(&self, name: &str) -> Option<&Cell> {
        self.cells.get(self.names.iter().position(|column| column == name)?)
    }

    /// `NULL` reads as 0.
    pub(super) fn int<T: TryFrom<i64>>(&self, name: &str) -> Result<T, StoreError> {
        let int = match self.cell(name) {
            Some(Cell::Int(int)) => *int,
            Some(Cell::Null) => 0,
            _ => return Err(unreadable(format!("`{name}` holds no number"))),
        };
        T::try_from(int).map_err(|_| unreadable(format!("`{name}` is out of range")))
    }

    /// `NULL` reads as empty.
    pub(super) fn bytes(&self, name: &str) -> Result<Bytes, StoreError> {
        match self.cell(name) {
            Some(Cell::Bytes(bytes)) => Ok(bytes.clone()),
            Some(Cell::Null) => Ok(Bytes::new()),
            _ => Err(unreadable(format!("`{name}` holds no bytes"))),
        }
    }

    pub(super) fn text(&self, name: &str) -> Result<String, StoreError> {
        Ok(String::from_utf8_lossy(&self.bytes(name)?).into_owned())
    }

    pub(super) fn id(&self) -> Result<RecordId, StoreError> {
        let id = self.bytes("id")?[..].try_into();
        id.map(RecordId).map_err(|_| unreadable("`id` is not 32 bytes"))
    }

    pub(super) fn state(&self) -> Result<State, StoreError> {
        State::from_code(self.int("state")?).ok_or_else(|| unreadable("its state is unknown"))
    }

    /// Reads the columns of the statement `read`.
    pub(super) fn record(&self) -> Result<Record, StoreError> {
        let response = self.bytes("response")?;
        let mut record = Record {
            format: self.int("format")?,
            token: self.int("token")?,
            fingerprint: self.bytes("fingerprint")?,
            attempt: self.int("attempt")?,
            state: self.state()?,
            status: self.int("status")?,
            unread: if response.is_empty() { self.int("response_length")? } else { 0 },
            response,
            past_expiry: self.int::<u8>("past_expiry")? == 1,
            ..Record::default()
        };
        let packed_lease: i64 = if record.state.is_held() { self.int("packed_lease")? } else { 0 };
        let remaining_ms = u64::try_from(packed_lease >> 1).unwrap_or(0);
        record.set_lease(Duration::from_millis(remaining_ms), packed_lease & 1 == 1);
        Ok(record)
    }
}
