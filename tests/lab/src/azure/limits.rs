//! Azure's documented rate limits, as token buckets. ARM's own limits are per identity, and all others are shared.

use std::collections::HashMap;
use std::time::Instant;

use http::Method;

use super::reply::{Outcome, Reply};
use super::route::Op;

#[derive(Clone, Copy)]
struct Limit {
    name: &'static str,
    size: f64,
    per_minute: f64,
}

const fn limit(name: &'static str, size: u32, per_minute: u32) -> Limit {
    Limit { name, size: size as f64, per_minute: per_minute as f64 }
}

const READS: Limit = limit("reads", 250, 1_500);
const WRITES: Limit = limit("writes", 200, 600);
const DELETES: Limit = limit("deletes", 200, 600);
const GET_ONE_VM: Limit = limit("Microsoft.Compute/LowCostGetResource", 36, 12);
const DELETE_ONE_VM: Limit = limit("Microsoft.Compute/DeleteVMResource", 12, 4);
const GET_VMS: Limit = limit("Microsoft.Compute/LowCostGetSubscriptionMaximum", 24_000, 8_000);
const LIST_VMS: Limit = limit("Microsoft.Compute/HighCostGetSubscriptionMaximum", 900, 300);
const DELETE_VMS: Limit = limit("Microsoft.Compute/DeleteVMSubscriptionMaximum", 1_500, 500);
const NETWORK_READS: Limit = limit("Microsoft.Network/Reads", 10_000, 2_000);
const NETWORK_WRITES: Limit = limit("Microsoft.Network/Writes", 1_000, 200);
const AKS: Limit = limit("Microsoft.ContainerService/Default", 60, 60);

struct Bucket {
    tokens: f64,
    counted: Instant,
}

/// Buckets by limit and by owner: an identity, a VM, or "" for the whole subscription.
#[derive(Default)]
pub(super) struct Limits {
    buckets: HashMap<(&'static str, String), Bucket>,
    /// For each identity, how many of its calls a shared limit has throttled.
    pub crowded_out: HashMap<String, usize>,
}

impl Limits {
    /// Charges a call to each bucket that applies. Returns the response headers that report the remaining calls.
    pub fn charge(&mut self, identity: &str, method: &Method, op: Op, name: &str) -> Outcome<Vec<(String, String)>> {
        let own = match *method {
            Method::GET => READS,
            Method::DELETE => DELETES,
            _ => WRITES,
        };
        let shared: &[_] = match op {
            Op::GetVm => &[(GET_ONE_VM, name), (GET_VMS, "")],
            Op::DeleteVm => &[(DELETE_ONE_VM, name), (DELETE_VMS, "")],
            Op::ListVms => &[(LIST_VMS, "")],
            Op::GetNic | Op::ListNics => &[(NETWORK_READS, "")],
            Op::PutNic | Op::DeleteNic => &[(NETWORK_WRITES, "")],
            _ if op.is_aks() => &[(AKS, "")],
            _ => &[],
        };

        let left = self.take(own, identity)?;
        let mut headers = vec![(format!("x-ms-ratelimit-remaining-subscription-{}", own.name), left.to_string())];
        let left = shared.iter().map(|&(limit, owner)| Ok(format!("{};{}", limit.name, self.take(limit, owner)?)));
        let left = left.collect::<Outcome<Vec<_>>>();
        let left = left.inspect_err(|_| *self.crowded_out.entry(identity.into()).or_default() += 1)?;
        if !left.is_empty() {
            headers.push(("x-ms-ratelimit-remaining-resource".into(), left.join(",")));
        }
        Ok(headers)
    }

    fn take(&mut self, limit: Limit, owner: &str) -> Outcome<u64> {
        let now = Instant::now();
        let per_second = limit.per_minute / 60.0;
        let bucket =
            self.buckets.entry((limit.name, owner.into())).or_insert(Bucket { tokens: limit.size, counted: now });
        bucket.tokens = limit.size.min(bucket.tokens + (now - bucket.counted).as_secs_f64() * per_second);
        bucket.counted = now;
        if bucket.tokens < 1.0 {
            return Err(Reply::throttled(((1.0 - bucket.tokens) / per_second).ceil() as u64));
        }
        bucket.tokens -= 1.0;
        Ok(bucket.tokens as u64)
    }
}
