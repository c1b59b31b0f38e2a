//! Suspends and resumes programs. The daemons do the work, and hold the state.

use std::time::Duration;

use dragon_admin::{Cause, Name, Refusal, Resumed, SuspendedProgram};
use dragon_protocol::{Code, Error};

use super::registry::Registry;
use crate::engine::Move;
use crate::link::Order;

pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

impl Registry {
    pub(super) fn suspend(
        &self,
        vm: &Name,
        program: u64,
        timeout: Option<Duration>,
        force: bool,
    ) -> Result<SuspendedProgram, Refusal> {
        let order = Order::Suspend { program, patience: timeout.unwrap_or(DEFAULT_TIMEOUT), force };
        self.tenant(vm)?.link.ask(&order).map_err(refusal)
    }

    pub(super) fn resume(
        &self,
        vm: &Name,
        program: u64,
        into: Option<Name>,
        gpu: Option<Name>,
    ) -> Result<Resumed, Refusal> {
        let (from, to) = (self.tenant(vm)?, self.tenant(into.as_ref().unwrap_or(vm))?);
        let gpus = to.vm().gpus;
        let index_of = |gpu: Name| {
            let lacks = || Cause::NotFound.because(format!("{} has no GPU {gpu}", to.name));
            gpus.iter().position(|own| *own == gpu).ok_or_else(lacks)
        };
        let away = (to.name != from.name)
            .then(|| Move { from: (&from.link.0).into(), to: (&to.link.0).into() });
        let order = Order::Resume { program, gpu: gpu.map(index_of).transpose()?, away };
        let (program, index): (_, usize) = from.link.ask(&order).map_err(refusal)?;
        let gpu = gpus
            .get(index)
            .cloned()
            .ok_or_else(|| Cause::Failed.because("the VM's GPUs have changed"))?;
        Ok(Resumed { vm: to.name.clone(), program, gpu })
    }
}

pub(super) fn refusal(error: Error) -> Refusal {
    match error.code {
        Code::NotReady => Cause::InUse.because(error.message),
        _ => super::registry::refusal(error),
    }
}
