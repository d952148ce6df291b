//! The handler of `/steps`, whose steps are listed in `X-Steps` as `name:kind`.

use std::time::Duration;

use actix_web::{
    Error, HttpRequest, HttpResponse,
    error::{ErrorBadGateway, ErrorBadRequest},
    http::StatusCode,
    rt::time::sleep,
    web::{Bytes, Data},
};
use actix_web_idempotency::{Claim, IdempotencyKey};

use crate::{
    effects::Effects,
    handler::{Runs, decide, header, pause},
};

const STALL: Duration = Duration::from_secs(60);

pub(crate) async fn run_steps(
    request: HttpRequest,
    _body: Bytes,
    claim: Claim,
    runs: Data<Runs>,
    effects: Data<Effects>,
) -> Result<HttpResponse, Error> {
    decide(&request, &claim).await?;
    pause(&request).await;
    let text = |name| header::<String>(&request, name).unwrap_or_default();
    let (list, tag, mut values) = (text("x-steps"), text("x-tag"), serde_json::Map::new());
    for step in list.split(',').map(str::trim).filter(|step| !step.is_empty()) {
        let (name, kind) = step.rsplit_once(':').unwrap_or((step, ""));
        let line = format!("{tag}/{name}");
        let effect = async || {
            runs.note(line.as_bytes())?;
            if text("x-stall") == name {
                sleep(STALL).await;
            }
            match text("x-fail") == name {
                true => Err(ErrorBadGateway("X-Fail asks for this")),
                false => Ok(IdempotencyKey::random().to_string()),
            }
        };
        let value = match kind {
            "tx" => effects.insert_in_step(&claim, name, &line, effect()).await?,
            "key" => {
                let with_key = async |key| {
                    runs.note(format!("{line}/{key}").as_bytes())?;
                    effect().await
                };
                claim.step_with_key(name, with_key).await?
            }
            "once" => claim.step_once(name, effect).await?,
            "read" => claim.step_read(name, effect).await?,
            _ => return Err(ErrorBadRequest("a step's kind is tx, key, once or read")),
        };
        if text("x-stall-after") == name {
            runs.note(format!("{line}/saved").as_bytes())?;
            sleep(STALL).await;
        }
        values.insert(name.into(), value.into());
    }
    Ok(HttpResponse::build(header(&request, "x-status").unwrap_or(StatusCode::CREATED))
        .json(values))
}
