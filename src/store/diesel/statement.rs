//! SQL with named parameters, as a query that Diesel prepares once for each connection.
//!
//! Diesel prepares every `sql_query`, and every `UPDATE` of its DSL, anew on each call.

use std::sync::Arc;

use diesel::{
    QueryResult,
    backend::Backend,
    query_builder::{AstPass, Query, QueryFragment, QueryId},
    result::Error,
    serialize::ToSql,
    sql_types::{BigInt, Binary, Text, Untyped},
};

use crate::store::Dialect;

/// The longest list, since MariaDB turns a longer one into a subquery.
pub(super) const MAX_LIST: usize = 999;

/// A Diesel backend that this crate has SQL for: PostgreSQL, SQLite, MySQL or MariaDB.
pub trait SupportedBackend: Binds {}

impl<DB: Binds> SupportedBackend for DB {}

/// Public in name only, which seals [`SupportedBackend`].
pub trait Binds: Backend + 'static {
    const DIALECT: Dialect;

    fn bind<'a>(value: &'a Value<'_>, out: &mut AstPass<'_, 'a, Self>) -> QueryResult<()>;
}

/// SQL cut at its parameters: each piece is some text and the parameter that follows it.
#[derive(Debug)]
pub(super) struct Template(Vec<(String, Option<&'static str>)>);

impl Template {
    /// Drops comments and indentation, and puts `schema` in the place of `/*schema*/`.
    pub(super) fn parse(sql: &'static str, dialect: Dialect, schema: &str) -> Self {
        let (mut pieces, mut text) = (Vec::new(), String::new());
        for line in sql.lines().map(str::trim).filter(|line| !line.starts_with("--")) {
            let mut rest = line.trim_end_matches(';');
            while let Some((before, name, after)) = split_at_parameter(rest) {
                text += &before.replace("/*schema*/", schema);
                match pieces.iter().position(|(_, earlier)| *earlier == Some(name)) {
                    // PostgreSQL numbers its parameters, so a value is sent only once.
                    Some(index) if dialect == Dialect::Postgres => {
                        text += &format!("${}", index + 1);
                    }
                    _ => pieces.push((std::mem::take(&mut text), Some(name))),
                }
                rest = after;
            }
            text += &rest.replace("/*schema*/", schema);
            text.push(' ');
        }
        pieces.push((text.trim_end().to_owned(), None));
        Self(pieces)
    }
}

/// What comes before the first `:name`, the name, and the rest. A `::cast` is no parameter.
fn split_at_parameter(sql: &str) -> Option<(&str, &str, &str)> {
    let in_name = |c: char| c.is_ascii_lowercase() || c == '_';
    let mut colons = sql.match_indices(':').map(|(at, _)| (&sql[..at], &sql[at + 1..]));
    let (before, rest) =
        colons.find(|(before, rest)| !before.ends_with(':') && rest.starts_with(in_name))?;
    let (name, after) = rest.split_at(rest.find(|c| !in_name(c)).unwrap_or(rest.len()));
    Some((before, name, after))
}

/// A parameter. A list is an array on PostgreSQL and a run of parameters elsewhere.
#[derive(Debug, Clone)]
pub enum Value<'a> {
    Int(i64),
    Blob(&'a [u8]),
    Text(&'a str),
    Ints(Vec<i64>),
    Blobs(Vec<&'a [u8]>),
    Texts(Vec<&'a str>),
}

impl Value<'_> {
    pub(super) fn bind_without_arrays<'a, DB>(
        &'a self,
        out: &mut AstPass<'_, 'a, DB>,
    ) -> QueryResult<()>
    where
        DB: Backend,
        i64: ToSql<BigInt, DB>,
        [u8]: ToSql<Binary, DB>,
        str: ToSql<Text, DB>,
    {
        match self {
            Self::Int(int) => out.push_bind_param::<BigInt, _>(int),
            Self::Blob(blob) => out.push_bind_param::<Binary, _>(*blob),
            Self::Text(text) => out.push_bind_param::<Text, _>(*text),
            Self::Ints(all) => each(all, out, |one, out| out.push_bind_param::<BigInt, _>(one)),
            Self::Blobs(all) => each(all, out, |one, out| out.push_bind_param::<Binary, _>(*one)),
            Self::Texts(all) => each(all, out, |one, out| out.push_bind_param::<Text, _>(*one)),
        }
    }
}

/// Each length is another cached statement, so the last item pads a list to one of a few.
pub(super) fn padded_length(items: usize) -> usize {
    [1, 4, 16, 64, 256, MAX_LIST].into_iter().find(|&length| length >= items).unwrap_or(items)
}

fn each<'a, T, DB: Backend>(
    items: &'a [T],
    out: &mut AstPass<'_, 'a, DB>,
    bind: impl Fn(&'a T, &mut AstPass<'_, 'a, DB>) -> QueryResult<()>,
) -> QueryResult<()> {
    let padding = items.last().into_iter().cycle().take(padded_length(items.len()) - items.len());
    items.iter().chain(padding).enumerate().try_for_each(|(index, item)| {
        out.push_sql(if index == 0 { "" } else { ", " });
        bind(item, out)
    })
}

/// A template and the values of its parameters.
#[derive(Debug, Clone)]
pub(crate) struct Statement<'a> {
    pub(super) name: &'static str,
    template: Arc<Template>,
    values: Vec<(&'static str, Value<'a>)>,
}

impl<'a> Statement<'a> {
    pub(super) fn new(name: &'static str, template: Arc<Template>) -> Self {
        Self { name, values: Vec::with_capacity(template.0.len()), template }
    }

    pub(super) fn bind(mut self, name: &'static str, value: Value<'a>) -> Self {
        self.values.push((name, value));
        self
    }

    fn value(&self, name: &str) -> Option<&Value<'a>> {
        self.values.iter().find(|(bound, _)| *bound == name).map(|(_, value)| value)
    }

    /// The length of the byte strings among its values.
    pub(super) fn bytes(&self) -> usize {
        let length = |(_, value): &(_, Value<'_>)| match value {
            Value::Blob(blob) => blob.len(),
            Value::Blobs(all) => all.iter().map(|blob| blob.len()).sum(),
            _ => 0,
        };
        self.values.iter().map(length).sum()
    }

    /// The same SQL with its values written as literals that no server setting reads differently.
    /// Only for a statement over integers and bytes that, on PostgreSQL, names each just once.
    pub(crate) fn to_text(&self, dialect: Dialect) -> String {
        let piece = |(text, name): &(String, Option<&str>)| match (
            name.and_then(|name| self.value(name)),
            dialect,
        ) {
            (Some(Value::Int(int)), _) => format!("{text}{int}"),
            (Some(Value::Blob(blob)), Dialect::Postgres) => {
                format!(r"{text}E'\\x{}'", hex::encode(blob))
            }
            (Some(Value::Blob(blob)), _) => format!("{text}x'{}'", hex::encode(blob)),
            _ => text.clone(),
        };
        self.template.0.iter().map(piece).collect()
    }
}

impl<DB: Binds> QueryFragment<DB> for Statement<'_> {
    fn walk_ast<'a>(&'a self, mut out: AstPass<'_, 'a, DB>) -> QueryResult<()> {
        for (text, parameter) in &self.template.0 {
            out.push_sql(text);
            if let Some(name) = parameter {
                let unbound = || Error::QueryBuilderError(format!(":{name} has no value").into());
                DB::bind(self.value(name).ok_or_else(unbound)?, &mut out)?;
            }
        }
        Ok(())
    }
}

/// Cached by its text.
impl QueryId for Statement<'_> {
    type QueryId = ();
    const HAS_STATIC_QUERY_ID: bool = false;
}

impl diesel::query_dsl::RunQueryDslSupport for Statement<'_> {}

impl Query for Statement<'_> {
    type SqlType = Untyped;
}
