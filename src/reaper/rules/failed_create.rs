//! `failed-create`: Azure has given up on the VM, and Karpenter has not noticed.

use super::{Verdict, describe, stalled_create};
use crate::{
    model::{cluster::Claim, finding::Rule},
    reaper::evidence::{Sight, World},
};

pub fn claim<'a>(claim: &'a Claim, world: &World<'a>) -> Verdict {
    if !stalled_create::awaits_node(claim, world) {
        return Ok(None);
    }
    let sight = world.vm_of(claim)?;
    let (state, error) = match sight {
        // `Failed` is about the last operation. A VM that runs may yet join.
        Sight::Exists(vm) if vm.state.is("Failed") && !vm.may_be_running() => (describe(sight), vm.error.as_ref()),
        _ => match world.machine_of(claim)?.filter(|machine| machine.state.is("Failed")) {
            Some(machine) => (format!("Machine {} is Failed", machine.id.name), machine.error.as_ref()),
            None if matches!(sight, Sight::Gone(..)) => (describe(sight), None),
            None => return Ok(None),
        },
    };
    let message = match error {
        Some(error) => format!("Has no Node, and {state}: {}.", error.trim_end_matches('.')),
        None => format!("Has no Node, and {state}."),
    };
    let code = error.and_then(|error| error.split(':').next()).map(str::to_owned);
    Ok(Some(stalled_create::replace(Rule::FailedCreate, claim, message, world)?.because(code)))
}
