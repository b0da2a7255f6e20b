//! Does for one Service what kube-proxy does: new connections to its cluster IP go to the ready pods in turn.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use lab::Object;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use super::pod::{Pod, get};

#[derive(Clone)]
struct Endpoint {
    address: String,
    readiness_url: String,
}

pub struct Service {
    pub address: String,
    spec: Object,
    endpoints: Arc<Mutex<Vec<Endpoint>>>,
    _accepting: AbortOnDropHandle<()>,
}

impl Service {
    pub async fn open(service: &Object) -> Result<Self> {
        let spec = Object(service["spec"].clone());
        let address = format!("{}:{}", spec.text("/clusterIP"), spec["ports"][0]["port"]);
        let listener = TcpListener::bind(&address).await;
        let listener = listener.with_context(|| format!("{address} must be a loopback address, as it is on Linux"))?;
        let endpoints = Arc::<Mutex<Vec<Endpoint>>>::default();
        let current = endpoints.clone();
        let accepting = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let mut endpoints = current.lock();
                let turn = endpoints.len().min(1);
                endpoints.rotate_left(turn);
                tokio::spawn(forward(client, endpoints.clone(), current.clone()));
            }
        });
        Ok(Self { address, spec, endpoints, _accepting: AbortOnDropHandle::new(accepting) })
    }

    /// Connections that are open stay with their pod, ready or not.
    pub fn route_to(&self, pods: &[Pod]) -> Result<()> {
        let selector = self.spec["selector"].as_object().context("the Service has no selector")?;
        let endpoint = |pod: &Pod| {
            ensure!(
                selector.iter().all(|(key, value)| pod.labels[key] == *value),
                "the Service does not select the pod"
            );
            let address =
                pod.ports.get(self.spec.text("/ports/0/targetPort")).context("the pod lacks the target port")?;
            Ok(Endpoint { address: address.clone(), readiness_url: pod.readiness_url.clone() })
        };
        *self.endpoints.lock() = pods.iter().map(endpoint).collect::<Result<_>>()?;
        Ok(())
    }
}

async fn forward(mut client: TcpStream, endpoints: Vec<Endpoint>, current: Arc<Mutex<Vec<Endpoint>>>) -> Result<()> {
    // The readiness checks take time. Meanwhile a rollout may add new pods and stop all the pods in `endpoints`.
    let added_since = std::iter::once(()).flat_map(move |()| current.lock().clone());
    for endpoint in endpoints.into_iter().chain(added_since) {
        if get(&endpoint.readiness_url).await.is_ok() {
            let mut pod = TcpStream::connect(&endpoint.address).await?;
            client.set_nodelay(true).and(pod.set_nodelay(true))?;
            tokio::io::copy_bidirectional(&mut client, &mut pod).await?;
            break;
        }
    }
    Ok(())
}
