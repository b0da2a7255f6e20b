//! GETs and paged lists.

use base64::prelude::*;
use serde_json::{Value, json};

use crate::azure::names::{MACHINES_POOL, machines_pool_id};
use crate::azure::operations::Status;
use crate::azure::render::{Detail, Pen};
use crate::azure::reply::Reply;
use crate::azure::resources::{Named, Table};
use crate::azure::route::Op;
use crate::azure::server::Request;
use crate::azure::state::State;

impl State {
    /// `None` if there is no such resource.
    pub(super) fn read(&self, request: &Request) -> Option<Reply> {
        let name = request.route.name.as_str();
        let pen = Pen::new(self, name);
        let preview = request.query("api-version").ends_with("-preview");
        let body = match request.route.op {
            Op::GetVm if request.expands_instance_view() => pen.vm(self.vms.get(name)?, Detail::InstanceView),
            Op::GetVm => pen.vm(self.vms.get(name)?, Detail::Whole),
            Op::GetNic => pen.nic(self.nics.get(name)?),
            Op::GetDisk => pen.disk(self.disks.get(name)?),
            Op::GetMachine => pen.machine(self.machines.get(name)?, preview),
            Op::GetPool => {
                json!({ "id": machines_pool_id(), "name": MACHINES_POOL, "properties": { "mode": "Machines" } })
            }
            Op::GetOperation => operation(self.operations.status(name.parse().ok()?)?),
            Op::ListVms => self.page(request, &self.vms, |pen, vm| pen.vm(vm, Detail::Listed)),
            Op::ListNics => self.page(request, &self.nics, Pen::nic),
            Op::ListDisks => self.page(request, &self.disks, Pen::disk),
            Op::ListScaleSets => self.page(request, &self.scale_sets, Pen::scale_set),
            Op::ListMachines => self.page(request, &self.machines, |pen, machine| pen.machine(machine, preview)),
            _ => return None,
        };
        Some(Reply::json(200, &body))
    }

    fn page<'a, T: Named>(
        &'a self,
        request: &Request,
        table: &Table<T>,
        write: impl Fn(&Pen<'a>, &T) -> Value,
    ) -> Value {
        // The cursor is the last name sent, with a prefix so that the cursor is never empty.
        let cursor = BASE64_URL_SAFE_NO_PAD.decode(request.query("$skiptoken")).unwrap_or_default();
        let cursor = String::from_utf8_lossy(&cursor);
        let empty = cursor.is_empty() && self.behaviour.empty_first_page;

        let mut rest = table.after(cursor.trim_start_matches('>'));
        let items: Vec<_> = rest.by_ref().take(if empty { 0 } else { self.behaviour.page_size }).collect();
        let value: Vec<_> = items.iter().map(|item| write(&Pen::new(self, item.name()), item)).collect();
        let mut page = json!({ "value": value });
        if empty || rest.next().is_some() {
            let cursor = BASE64_URL_SAFE_NO_PAD.encode(format!(">{}", items.last().map_or("", |item| item.name())));
            let version = request.query("api-version");
            page["nextLink"] =
                format!("{}{}?api-version={version}&%24skiptoken={cursor}", self.arm_url, request.path).into();
        }
        page
    }
}

fn operation(status: &Status) -> Value {
    let (status, failure) = match status {
        Status::InProgress => return json!({ "status": "InProgress" }),
        Status::Succeeded => return json!({ "status": "Succeeded" }),
        Status::Failed(failure) => ("Failed", failure),
        Status::Canceled(failure) => ("Canceled", failure),
    };
    json!({ "status": status, "error": { "code": failure.code, "message": failure.message } })
}
