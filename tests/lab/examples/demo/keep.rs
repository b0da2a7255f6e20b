//! `cargo demo --keep`: a cluster with unresolved incidents, for a person to try commands on.

use std::path::Path;

use anyhow::Result;
use lab::Lab;
use lab::azure::{Failure, Nic, names};
use lab::programs::Program;

pub async fn run(binary: &Path) -> Result<()> {
    let lab = Lab::builder(binary).start().await?;
    seed(&lab).await?;
    let _gate = lab.start_gate().await?;

    let kubectl = Program::Kubectl.find().await?;
    let folders = [binary, &kubectl].map(|program| quote(&program.parent().unwrap_or(program).to_string_lossy()));
    let mut variables = lab.guard(&[]).environment()?;
    variables.retain(|name, _| name != "HOME" && name != "PATH");
    let mut exports: Vec<_> =
        variables.iter().map(|(name, value)| format!("export {name}={}", quote(&value.to_string_lossy()))).collect();
    exports.push(format!("export PATH={}:\"$PATH\":{}", folders[0], folders[1]));
    let exports = exports.join("\n");
    let file = lab.write("env.sh", format!("{exports}\n"))?;

    println!(
        "
A cluster with some unresolved incidents is running. The gate is in enforce mode, and Karpenter is stopped.

{exports}

In another shell, load those variables and try these commands:

  . {}
  kubectl get nodeclaims,nodes
  kubectl patch nodeclaim default-alive --type merge -p '{{\"metadata\":{{\"finalizers\":null}}}}'
  nodeclaim-guard status
  nodeclaim-guard explain default-drain
  nodeclaim-guard release --all --grace 2s
  nodeclaim-guard reap --mode enforce --grace 0s    # run it twice: only the second run acts

Press Ctrl-C to stop the cluster and remove its files.",
        quote(&file.to_string_lossy())
    );
    Ok(tokio::signal::ctrl_c().await?)
}

async fn seed(lab: &Lab) -> Result<()> {
    lab.kube.create_node_pool("default").await?;
    lab.worker("default-alive").create().await?;
    for name in ["default-gone1", "default-gone2", "default-gone3"] {
        lab.worker(name).without_vm().draining().create().await?;
    }
    let blocked = lab.worker("default-drain").draining().create().await?;
    lab.pod("database", &blocked.node).under_budget().create().await?;
    lab.worker("default-nocap").unregistered().vm(|vm| vm.set_failed(Failure::allocation())).create().await?;
    lab.azure.state().nics.insert(Nic::new("aks-default-quota", names::karpenter_tags(Some("default"))));
    Ok(())
}

fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
