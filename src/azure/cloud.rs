//! Which Azure cloud to talk to.

use std::path::Path;

use encoding_rs::UTF_8;
use serde_json::Value;
use url::Url;

use crate::{
    azure::{ConfigError, az},
    util::macros::words,
};

words! {
    CloudName { Public = "AzurePublicCloud", UsGovernment = "AzureUSGovernmentCloud", China = "AzureChinaCloud" }
}

impl CloudName {
    /// Accepts the cloud names of Karpenter and of the Azure CLI.
    pub fn parse(input: &str) -> Result<Self, String> {
        match input.trim().to_lowercase().as_str() {
            "azurecloud" | "azurepublic" => Ok(Self::Public),
            "azureusgovernment" => Ok(Self::UsGovernment),
            "azurechina" => Ok(Self::China),
            _ => input.parse(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cloud {
    pub arm: Url,
    pub authority: Url,
    pub audience: String,
}

/// Reads an endpoint that a token will be sent to.
pub fn parse_endpoint(input: &str) -> Result<Url, String> {
    let text = input.trim();
    Url::parse(text)
        .ok()
        .filter(|url| {
            url.scheme() == "https" && url.path() == "/" && url.query().is_none() && url.username().is_empty()
        })
        .ok_or_else(|| format!("{text:?} is not an endpoint: write it as https://HOST or https://HOST:PORT"))
}

impl Cloud {
    pub fn named(name: CloudName) -> Result<Self, ConfigError> {
        let [arm, authority, audience] = match name {
            CloudName::Public => ["management.azure.com", "login.microsoftonline.com", "management.core.windows.net"],
            CloudName::UsGovernment => {
                ["management.usgovcloudapi.net", "login.microsoftonline.us", "management.core.usgovcloudapi.net"]
            }
            CloudName::China => {
                ["management.chinacloudapi.cn", "login.chinacloudapi.cn", "management.core.chinacloudapi.cn"]
            }
        }
        .map(|host| format!("https://{host}/"));
        Self::new(&arm, &authority, &audience).map_err(ConfigError)
    }

    fn new(arm: &str, authority: &str, audience: &str) -> Result<Self, String> {
        Ok(Self {
            arm: parse_endpoint(arm)?,
            authority: parse_endpoint(authority)?,
            audience: audience.trim().to_owned(),
        })
    }

    pub fn from_file(path: &Path) -> Result<Self, ConfigError> {
        std::fs::read(path)
            .map_err(|error| error.to_string())
            .and_then(|bytes| Self::from_environment(&bytes))
            .map_err(|why| ConfigError(format!("cannot use the environment file {}: {why}", path.display())))
    }

    fn from_environment(bytes: &[u8]) -> Result<Self, String> {
        // A byte order mark overrides UTF-8. Windows PowerShell's `>` writes UTF-16 with one.
        let json: Value =
            serde_json::from_str(&UTF_8.decode(bytes).0).map_err(|error| format!("it is not JSON: {error}"))?;
        // Karpenter reads this file with Go, which ignores the letter case of keys.
        let field = |name: &str| {
            let found = json.as_object().into_iter().flatten().find(|(key, _)| key.trim().eq_ignore_ascii_case(name));
            let value = found.and_then(|(_, value)| value.as_str()).filter(|value| !value.trim().is_empty());
            value.ok_or_else(|| format!("it has no {name}"))
        };
        Self::new(field("resourceManagerEndpoint")?, field("activeDirectoryEndpoint")?, field("tokenAudience")?)
    }

    /// The cloud that `az cloud set` chose, or why the Azure CLI did not say.
    pub async fn from_cli() -> Result<Self, String> {
        let cloud = az::cloud_show().await.and_then(|shown| Self::from_shown(&shown));
        cloud.map_err(|why| {
            format!("`az cloud show` failed, and neither --cloud nor --environment-file names a cloud: {why}")
        })
    }

    fn from_shown(text: &str) -> Result<Self, String> {
        let json: Value = serde_json::from_str(text).map_err(|error| format!("its output is not JSON: {error}"))?;
        let endpoint = |name: &str| {
            let value = json.get("endpoints").and_then(|all| all.get(name)?.as_str());
            value.filter(|value| !value.trim().is_empty()).ok_or_else(|| format!("its output has no endpoints.{name}"))
        };
        Self::new(endpoint("resourceManager")?, endpoint("activeDirectory")?, endpoint("activeDirectoryResourceId")?)
    }

    /// The audience keeps its final slash, so the usual scope has two slashes before `.default`.
    pub fn token_scope(&self) -> String {
        format!("{}/.default", self.audience)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "{\r\n \"ResourceManagerEndpoint\": \" https://arm.example \",\r\n \
        \"activeDirectoryEndpoint\": \"https://login.example/\",\r\n \"tokenAudience\": \"https://core.example/\"\r\n}\r\n";

    #[test]
    fn each_cloud_has_its_own_endpoint_and_audience() {
        for (name, arm, scope) in [
            ("azurepubliccloud", "management.azure.com", "https://management.core.windows.net//.default"),
            (
                " AzureUSGovernment\n",
                "management.usgovcloudapi.net",
                "https://management.core.usgovcloudapi.net//.default",
            ),
            ("AZURECHINACLOUD", "management.chinacloudapi.cn", "https://management.core.chinacloudapi.cn//.default"),
        ] {
            let cloud = Cloud::named(CloudName::parse(name).unwrap()).unwrap();
            assert_eq!((cloud.arm.host_str(), cloud.token_scope().as_str()), (Some(arm), scope));
        }
    }

    #[test]
    fn an_environment_file_reads_the_same_however_it_was_saved() {
        let marked = format!("\u{feff}{FILE}");
        let utf16: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [FILE.as_bytes(), marked.as_bytes(), &utf16] {
            let cloud = Cloud::from_environment(bytes);
            assert_eq!(cloud, Cloud::new("https://arm.example/", "https://login.example", "https://core.example/"));
        }
    }

    #[test]
    fn the_cli_sets_endpoint_authority_and_audience_together() {
        let shown = r#"{"name": "AzureUSGovernment", "endpoints": {
            "activeDirectory": "https://login.microsoftonline.us",
            "activeDirectoryResourceId": "https://management.core.usgovcloudapi.net/",
            "resourceManager": "https://management.usgovcloudapi.net/"}}"#;
        assert_eq!(Cloud::from_shown(shown), Ok(Cloud::named(CloudName::UsGovernment).unwrap()));
        for key in ["activeDirectory", "activeDirectoryResourceId", "resourceManager"] {
            let partial = shown.replace(&format!("\"{key}\""), "\"other\"");
            assert_eq!(Cloud::from_shown(&partial), Err(format!("its output has no endpoints.{key}")));
        }
    }

    #[test]
    fn a_missing_key_is_named() {
        assert_eq!(
            Cloud::from_environment(FILE.replace("tokenAudience", "x").as_bytes()).unwrap_err(),
            "it has no tokenAudience"
        );
    }

    #[test]
    fn a_token_never_goes_over_plain_http() {
        assert!(parse_endpoint("http://arm.example").is_err() && parse_endpoint("https://arm.example/path").is_err());
    }
}
