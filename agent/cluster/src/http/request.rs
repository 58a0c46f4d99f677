//! Turns a request into the arguments of a call.

use axum::body::Bytes;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{Method, header};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};
use taskward_operations::{Peer, token};

use super::routes::Field::{self, *};
use super::{Call, Error, Result};

/// The parameters that every route takes.
const COMMON: &[Field] = &[
    Text("namespace", "Namespace"),
    Text("region", "Region"),
    Number("index", "MinQueryIndex"),
    Flag("stale", "AllowStale"),
    Text("prefix", "Prefix"),
    Text("filter", "Filter"),
    Number("per_page", "PerPage"),
    Text("next_token", "NextToken"),
    Flag("reverse", "Reverse"),
    Text("idempotency_token", "IdempotencyToken"),
    Text("node_id", "NodeID"),
    Text("server_id", "ServerID"),
];

pub struct Asked {
    pub head: Parts,
    pub peer: Peer,
    /// Without its escapes.
    pub path: String,
    pub query: Vec<(String, String)>,
    pub token: String,
    pub body: Bytes,
}

/// Go reads the names in JSON in any case.
pub fn field<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    object
        .as_object()?
        .iter()
        .find(|(key, value)| key.eq_ignore_ascii_case(name) && !value.is_null())
        .map(|(_, value)| value)
}

impl Asked {
    /// The listener has already limited the body's size.
    pub async fn read(request: Request) -> Result<Self> {
        let (head, body) = request.into_parts();
        Ok(Self {
            peer: *head.extensions.get().ok_or_else(|| Error::internal("the request's origin is unknown"))?,
            path: percent_encoding::percent_decode_str(head.uri.path()).decode_utf8_lossy().into(),
            query: form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes())
                .into_owned()
                .collect(),
            token: token(&head.headers),
            body: axum::body::to_bytes(body, usize::MAX).await.map_err(Error::invalid)?,
            head,
        })
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.query.iter().find(|(key, _)| key == name).map(|(_, value)| &**value)
    }

    pub fn is_from_go(&self) -> bool {
        self.head
            .headers
            .get(header::USER_AGENT)
            .is_some_and(|agent| agent.as_bytes().starts_with(b"Go-http-client"))
    }

    fn json(&self) -> Result<Value> {
        match self.body.trim_ascii() {
            [] => Ok(Value::Null),
            text => serde_json::from_slice(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text))
                .map_err(|error| Error::invalid(format!("read the body: {error}"))),
        }
    }

    /// The values that one field gives, each with the name of its argument.
    fn values(&self, wanted: Field, body: &Value) -> Result<Vec<(&'static str, Value)>> {
        let parse = |name: &str, to, what: &str, read: fn(&str) -> Option<Value>| match self.parameter(name) {
            None => Ok(Vec::new()),
            Some("") if name != "stale" => Ok(Vec::new()),
            Some(text) => read(text)
                .map(|value| vec![(to, value)])
                .ok_or_else(|| Error::invalid(format!("the parameter `{name}` must be {what}"))),
        };
        match wanted {
            Text(name, to) => parse(name, to, "text", |text| Some(text.into())),
            Number(name, to) => {
                parse(name, to, "a whole number", |text| text.parse::<i64>().ok().map(Value::from))
            }
            Json(name, to) => parse(name, to, "JSON", |text| serde_json::from_str(text).ok()),
            Flag(name, to) => parse(name, to, "true or false", |text| match &*text.to_lowercase() {
                "" | "1" | "t" | "true" => Some(true.into()),
                "0" | "f" | "false" => Some(false.into()),
                _ => None,
            }),
            Body(names) => {
                Ok(names.split(' ').filter_map(|name| Some((name, field(body, name)?.clone()))).collect())
            }
            Renamed(name, to) => Ok(field(body, name).map(|value| (to, value.clone())).into_iter().collect()),
            Field::Bytes(to) => Ok(vec![(to, BASE64_STANDARD.encode(&self.body).into())]),
            Fixed(to, text) => Ok(vec![(to, serde_json::from_str(text).map_err(Error::internal)?)]),
        }
    }
}

impl Call {
    /// Only the fields that the route lists are passed on, so that no caller can set those that servers keep for
    /// each other.
    pub(super) fn arguments(&self) -> Result<Value> {
        let (asked, route) = (&self.asked, self.route);
        let has_json = asked.head.method != Method::GET
            && !route.fields.iter().any(|field| matches!(field, Field::Bytes(_)));
        let body = if has_json { asked.json()? } else { Value::Null };
        let mut arguments = json!({"Region": self.member.host.config.region, "AuthToken": asked.token});
        for &wanted in [Body("Namespace Region")].iter().chain(COMMON).chain(route.fields) {
            for (name, value) in asked.values(wanted, &body)?.into_iter().filter(|(_, value)| *value != "") {
                *name.split('.').fold(&mut arguments, |object, step| &mut object[step]) = value;
            }
        }
        if let Some(wait) = asked.parameter("wait").filter(|wait| !wait.is_empty()) {
            arguments["MaxQueryTime"] = taskward_jobspec::parse_duration(wait)
                .map_err(|error| Error::invalid(format!("wait: {error}")))?
                .into();
        }
        if arguments["Payload"].as_str().is_some_and(|text| BASE64_STANDARD.decode(text).is_err()) {
            return Err(Error::invalid("the payload is not base64"));
        }
        if let Some(spec) = arguments.get_mut("DrainStrategy") {
            *spec = ["Deadline", "IgnoreSystemJobs"]
                .into_iter()
                .filter_map(|name| Some((name.to_owned(), field(spec, name)?.clone())))
                .collect::<Map<_, _>>()
                .into();
        }
        if let Some(name) = route.subject() {
            arguments[name] = self.subject.clone().into();
        }
        if let (super::routes::Place::Node(_), true) =
            (route.place, arguments["NodeID"].is_null() && arguments["ServerID"].is_null())
        {
            arguments["NodeID"] = self.member.identity.node_id.clone().into();
        }
        Ok(arguments)
    }
}
