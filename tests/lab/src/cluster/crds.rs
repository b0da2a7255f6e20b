//! Karpenter's CRDs: the real CRDs from `LAB_CRD_DIR` if it is set, and minimal CRDs otherwise.

use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result};
use futures::future::try_join_all;
use serde_json::{Value, json};

use super::{ClaimVersion, Kind, Kube};
use crate::wait;

pub async fn install(kube: &Kube, version: ClaimVersion) -> Result<()> {
    let real = env::var_os("LAB_CRD_DIR").filter(|dir| !dir.is_empty());
    for crd in definitions(real.as_deref().map(Path::new), version)? {
        kube.create(Kind::Crd, crd).await?;
    }
    let lists = || try_join_all([Kind::Claim, Kind::NodePool, Kind::NodeClass].map(|kind| kube.list(kind)));
    let served = async || Ok(lists().await.is_ok());
    wait::until("Karpenter's CRDs are served", served).await
}

fn definitions(real: Option<&Path>, version: ClaimVersion) -> Result<[Value; 3]> {
    let claims = match real {
        Some(dir) => read(&dir.join(format!("nodeclaims-{}.yaml", version.as_str())))?,
        None => minimal(Kind::Claim, version),
    };
    let pools = match (real, version) {
        (Some(dir), ClaimVersion::V1) => read(&dir.join("nodepools-v1.yaml"))?,
        _ => minimal(Kind::NodePool, version),
    };
    let classes = match real {
        Some(dir) => read(&dir.join("aksnodeclasses.yaml"))?,
        None => minimal(Kind::NodeClass, version),
    };
    Ok([claims, pools, classes])
}

fn read(file: &Path) -> Result<Value> {
    let parse = || anyhow::Ok(serde_saphyr::from_str(&fs::read_to_string(file)?)?);
    let mut crd = parse().with_context(|| format!("LAB_CRD_DIR is set, but {} cannot be read", file.display()))?;
    remove_descriptions(&mut crd);
    Ok(crd)
}

/// Descriptions are most of a real CRD's size, and every read of the CRD costs the API server time for them.
fn remove_descriptions(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|name, value| name != "description" || !value.is_string());
            fields.values_mut().for_each(remove_descriptions);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_descriptions),
        _ => {}
    }
}

fn minimal(kind: Kind, version: ClaimVersion) -> Value {
    let (plural, meta) = (kind.plural(), kind.type_meta(version));
    let (group, version) = meta["apiVersion"].as_str().and_then(|it| it.split_once('/')).unwrap_or_default();
    let open = json!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true });
    let mut status = open.clone();
    status["properties"] = json!({ "providerID": { "type": "string" }, "nodeName": { "type": "string" } });
    json!({
        "metadata": { "name": format!("{plural}.{group}") },
        "spec": {
            "group": group,
            "scope": "Cluster",
            "names": { "kind": meta["kind"], "plural": plural },
            "versions": [{
                "name": version,
                "served": true,
                "storage": true,
                "subresources": { "status": {} },
                "schema": { "openAPIV3Schema": { "type": "object", "properties": { "spec": open, "status": status } } },
            }],
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_without_the_real_crds_is_an_error_and_no_fallback() -> Result<()> {
        let error = definitions(Some(tempfile::tempdir()?.path()), ClaimVersion::V1).unwrap_err();
        assert!(error.to_string().contains("nodeclaims-v1.yaml"), "{error}");
        Ok(())
    }
}
