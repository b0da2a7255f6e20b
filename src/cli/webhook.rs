//! `webhook`: serves the gate.

use std::{sync::Arc, time::Duration};

use super::{Exit, Stop, args::WebhookArgs, setup};
use crate::{
    admin::{self, figures::Figures, process},
    azure::Role,
    cluster::{Cluster, Kubernetes},
    gate::{self, Gate, verdict},
    model::{
        Mode,
        calls::Operation,
        failure::{Cause, Failure},
        id::Scope,
        time::secs,
    },
    reaper::{ledger::Store, policy::Policy, settings::Given},
    tls::{self, Certificates},
};

const DISCOVER_EVERY: Duration = secs(10);

pub async fn run(args: WebhookArgs) -> Result<Exit, Stop> {
    let (given, client) = (args.azure.given(), args.cluster.client().await);
    // With a scope and certificate files, the cluster is needed only for the reaper's figures.
    let is_needed = given.whole_scope().is_none() || args.tls.tls_secret.is_some();
    let client = if is_needed { Some(client?) } else { client.ok() };
    let certificates = Certificates::start(certificate_source(&args, client.clone())?)?;
    let cluster = client.map(|client| Arc::new(Kubernetes::new(client, args.cluster.namespace())));

    let azure = args.azure.connect(Role::Gate).await?;
    let policy =
        verdict::Policy { on_unknown: args.on_unknown, settle: args.azure.settle.unwrap_or(Policy::default().settle) };
    let gate = Arc::new(Gate::new(azure.clone(), policy));
    let mode = args.mode.iter().rfind(|mode| mode.rule.is_none()).map_or(Mode::Observe, |mode| mode.value);
    match (given.whole_scope(), cluster.clone()) {
        (Some(scope), _) => gate.set_scope(Ok(scope)),
        (None, cluster) => drop(cluster.map(|cluster| tokio::spawn(discover(gate.clone(), cluster, given)))),
    }

    let stopping = setup::stop_signal()?;
    let mut registry = process::registry(azure, Operation::OF_GATE);
    let metrics = gate::Metrics::register(&mut registry);
    let figures = cluster.map(|cluster| Figures::register(&mut registry, cluster, setup::holder()));
    let served = certificates.clone();
    process::on_scrape(&mut registry, move |scrape| {
        let expiry = served.expires_at().map(|at| at.as_second());
        expiry.map_or(Ok(()), |at| {
            scrape.gauge("certificate_expiry_timestamp_seconds", "When the served certificate ends.", at)
        })
    });

    let tls = certificates.server_config()?;
    let (listener, admin) = (setup::bind(args.listen, "reviews")?, setup::bind(args.admin_listen, "admin")?);
    let (leaving, starting) = (stopping.clone(), gate.clone());
    tokio::spawn(admin::serve(admin, registry, move || match () {
        () if leaving.is_cancelled() => Err("stopping\n"),
        () if !certificates.ready() => Err("no valid certificate\n"),
        () if starting.is_starting() => Err("finding the subscription and the node resource group\n"),
        () => Ok(()),
    }));

    tracing::info!(%mode, version = env!("CARGO_PKG_VERSION"), "the gate is up");
    let figures = async {
        if let Some(figures) = figures {
            stopping.run_until_cancelled(figures.follow()).await;
            figures.hand_over().await;
        }
    };
    tokio::join!(gate::serve(listener, tls, (gate, mode, metrics), (stopping.clone(), args.shutdown_delay)), figures);
    Ok(Exit::Done)
}

fn certificate_source(args: &WebhookArgs, client: Option<kube::Client>) -> Result<tls::Source, Stop> {
    let tls = &args.tls;
    let files =
        tls.tls_cert_file.clone().zip(tls.tls_key_file.clone()).map(|(cert, key)| tls::Source::Files { cert, key });
    let managed = || {
        Some(tls::Source::Managed(tls::Managed {
            client: client?,
            namespace: args.cluster.namespace().to_owned(),
            secret: tls.tls_secret.clone()?,
            webhook_configuration: tls.webhook_configuration.clone()?,
            names: tls.tls_dns_name.clone(),
            validity: tls.tls_validity,
            ca_validity: tls.tls_ca_validity,
        }))
    };
    files
        .or_else(managed)
        .ok_or_else(|| Stop::usage("no certificate: pass --tls-cert-file and --tls-key-file, or --tls-secret"))
}

/// Keeps trying, because a gate that can't tell still lets Nodes and overrides through, and says why not the rest.
async fn discover(gate: Arc<Gate>, cluster: Arc<Kubernetes>, given: Given) {
    loop {
        match scope(&cluster, &given).await {
            Ok(scope) => {
                tracing::info!(%scope, "found the scope");
                return gate.set_scope(Ok(scope));
            }
            Err(why) => {
                tracing::error!(error = why, "cannot find the scope");
                gate.set_scope(Err(Failure::new(Cause::Other, "the gate does not know its resource group", why)));
            }
        }
        tokio::time::sleep(DISCOVER_EVERY).await;
    }
}

async fn scope(cluster: &Kubernetes, given: &Given) -> Result<Scope, String> {
    let of_nodes = cluster.node_scopes().await.map_err(|failure| format!("cannot list Nodes: {failure}"))?;
    let remembered = match of_nodes.len() {
        0 | 1 => None,
        _ => Store::load(cluster as &dyn Cluster).await.ok().and_then(|store| store.ledger.settings),
    };
    given.scope(&of_nodes, remembered.as_ref().map(|settings| &settings.scope)).map_err(|why| why.to_string())
}
