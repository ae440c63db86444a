//! A survey as Prometheus reads it, and the endpoint that serves it.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};
use timecrypt::{TableStatus, Timestamp};
use tiny_http::{Header, Response};

use super::folder::Server;
use super::survey::Survey;
use crate::error::{Error, Result};

fn seconds(time: Timestamp) -> f64 {
    (time.micros() / 1_000_000) as f64
}

fn encode(survey: &Survey) -> prometheus::Result<String> {
    let registry = Registry::new_custom(Some("timecrypt".into()), None)?;
    let gauges = |name: &str, help: &str, labels: &[&str]| {
        let gauges = GaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(gauges.clone())).map(|()| gauges)
    };
    let gateway = survey.gateway.as_ref();
    let start = gateway.and_then(|of| if let Server::Running(since) = of.server { Some(since as f64) } else { None });
    let flag = |holds: bool| f64::from(u8::from(holds));
    for (name, help, value) in [
        ("status_timestamp_seconds", "When these figures were taken.", Some(seconds(survey.time))),
        ("store_up", "Whether the store answers.", Some(flag(survey.is_reachable))),
        ("needs_attention", "Whether anything needs a person.", Some(flag(!survey.concerns.is_empty()))),
        ("gateway_up", "Whether the gateway's server runs.", gateway.map(|_| flag(start.is_some()))),
        ("gateway_start_time_seconds", "When it started.", start),
        (
            "tls_expiry_timestamp_seconds",
            "When its certificate for TLS ends.",
            gateway.and_then(|of| of.certificate_ends).map(|end| end as f64),
        ),
    ] {
        let gauges = gauges(name, help, &[])?;
        value.into_iter().for_each(|value| gauges.with_label_values::<&str>(&[]).set(value));
    }

    type Figure = fn(&TableStatus) -> Option<f64>;
    let of_tables: [(&str, &str, Figure); 6] = [
        ("newest_row_timestamp_seconds", "The time of the latest verified row.", |of| of.newest_row.map(seconds)),
        ("waiting_rows", "Rows of feeds that wait for compaction.", |of| Some(of.waiting?.rows as f64)),
        ("waiting_records", "Records of tails that wait for compaction.", |of| Some(of.waiting?.records as f64)),
        ("certificate_expiry_timestamp_seconds", "When the first writer's certificate ends.", |of| {
            Some(seconds(of.certificates.first()?.ends))
        }),
        ("last_audit_timestamp_seconds", "When the last audit ended.", |of| of.last_audit.map(seconds)),
        ("last_checkpoint_timestamp_seconds", "When the last checkpoint was made.", |of| {
            of.last_checkpoint.map(seconds)
        }),
    ];
    for (name, help, figure) in of_tables {
        let gauges = gauges(name, help, &["table"])?;
        for table in &survey.tables {
            figure(table).into_iter().for_each(|value| gauges.with_label_values(&[&table.name]).set(value));
        }
    }
    let problems = gauges("problems", "What needs a person, by its kind.", &["kind", "table"])?;
    for concern in &survey.concerns {
        problems.with_label_values(&[concern.kind, concern.table.as_deref().unwrap_or_default()]).inc();
    }
    let failures =
        CounterVec::new(Opts::new("failed_verifications_total", "Answers that did not verify."), &["table"])?;
    registry.register(Box::new(failures.clone()))?;
    let counts = survey.tables.iter().map(|table| (table.name.as_str(), table.failed_verifications));
    for (table, count) in counts.chain([("", survey.failed_verifications)]) {
        failures.with_label_values(&[table]).inc_by(count as f64);
    }
    TextEncoder::new().encode_to_string(&registry.gather())
}

pub fn text(survey: &Survey) -> Result<String> {
    encode(survey).map_err(|cause| Error::failed(format!("cannot write the metrics: {cause}")))
}

/// Serves the last figures that it was given, so no request waits for the store or sets any work off.
pub struct Endpoint(Arc<Mutex<Option<String>>>);

impl Endpoint {
    pub fn open(address: SocketAddr) -> Result<Self> {
        let server = tiny_http::Server::http(address).map_err(|cause| {
            Error::failed(format!("cannot serve metrics on {address}: {cause}")).hint("Choose another with --metrics.")
        })?;
        let latest = Arc::new(Mutex::new(None::<String>));
        let shown = latest.clone();
        std::thread::spawn(move || {
            for request in server.incoming_requests() {
                let (status, text) = match shown.lock().ok().and_then(|text| text.clone()) {
                    _ if request.url().split('?').next() != Some("/metrics") => (404, "see /metrics\n".into()),
                    None => (503, "there are no figures yet; see the gateway's log\n".into()),
                    Some(text) => (200, text),
                };
                let mut response = Response::from_data(text).with_status_code(status);
                Header::from_bytes("Content-Type", prometheus::TEXT_FORMAT)
                    .into_iter()
                    .for_each(|of| response.add_header(of));
                // A client that does not read must not hold up the next.
                let _ = std::thread::Builder::new().spawn(|| request.respond(response));
            }
        });
        Ok(Self(latest))
    }

    pub fn show(&self, text: Option<String>) {
        self.0.lock().into_iter().for_each(|mut latest| latest.clone_from(&text));
    }
}
