//! Moves all programs off a GPU.

use std::time::Duration;

use dragon_admin::{AnyGpu, Cause, Drained, Name, Refusal, RemoteGpu};
use dragon_protocol::Code;
use dragon_protocol::status::{ProgramStatus, VmStatus};
use serde::de::IgnoredAny;

use super::registry::{Registry, in_parallel};
use super::suspension::{DEFAULT_TIMEOUT, refusal};
use super::tenant::Tenant;
use crate::link::Order;

/// How often a drain suspends the programs that have started since it last did.
const ROUNDS: usize = 8;
/// Each has two handshakes under way, and a gateway takes only so many.
const MOVES_AT_ONCE: usize = 16;

impl Registry {
    /// One VM that cannot be moved does not keep the others.
    pub(super) fn drain(
        &self,
        gpu: &Name,
        to: Option<&AnyGpu>,
        timeout: Option<Duration>,
    ) -> Result<Vec<Drained>, Refusal> {
        let named = |name| {
            self.gpus
                .get(name)
                .ok_or_else(|| Cause::NotFound.because(format!("there is no GPU {name}")))
        };
        let drained = named(gpu)?;
        if let Some(AnyGpu::Own(to)) = to
            && (to == gpu || !named(to)?.can_replace(drained))
        {
            let why = format!(
                "{to} is not another GPU with the architecture, multiprocessors and VMM API of {gpu}"
            );
            return Err(Cause::Invalid.because(why));
        }
        let suits = |name: &&Name| {
            let is_allowed = to.is_none_or(|to| *to == AnyGpu::Own((*name).clone()));
            *name != gpu && is_allowed && self.gpus[*name].can_replace(drained)
        };
        let others = Vec::from_iter(self.gpus.keys().filter(suits));

        let patience = timeout.unwrap_or(DEFAULT_TIMEOUT);
        let (mut done, mut refusals) = (Vec::new(), Vec::<Refusal>::new());
        for tenant in self.all() {
            let Some(index) = tenant.vm().gpus.iter().position(|own| own == gpu) else { continue };
            let drained = self.drain_vm(&tenant, index, &others, patience).transpose();
            match drained.unwrap_or_else(|| send_abroad(&tenant, index, to, patience)) {
                Ok(drained) => done.push(drained),
                Err(refusal) => {
                    refusals.push(refusal.cause.because(format!("{}: {refusal}", tenant.name)))
                }
            }
        }
        let Some(first) = refusals.first() else { return Ok(done) };
        let mut lines = Vec::from_iter(refusals.iter().map(Refusal::to_string));
        lines.extend(done.iter().map(|it| format!("{} has moved to {}", it.vm, it.to)));
        Err(first.cause.because(format!("cannot drain {gpu}: {}", lines.join("; "))))
    }

    /// Gives nothing if none of the `others` will do.
    fn drain_vm(
        &self,
        tenant: &Tenant,
        index: usize,
        others: &[&Name],
        patience: Duration,
    ) -> Result<Option<Drained>, Refusal> {
        let own = tenant.vm().gpus;
        let (had, lacked): (Vec<&Name>, Vec<_>) =
            others.iter().partition(|other| own.contains(other));
        let replacement =
            lacked.into_iter().find(|other| self.check_replacement(tenant, index, other).is_ok());
        let Some(to) = replacement.or(had.first().copied()) else { return Ok(None) };

        let mut programs = Vec::new();
        let suspend = |program| Order::Suspend { program, patience, force: false };
        let mut vacate = || for_all_on(tenant, index, usize::MAX, suspend, &mut programs);
        let moved = match replacement {
            Some(to) => self.replace(tenant, index, to, vacate),
            None => vacate(),
        };
        let target = own.iter().position(|own| own == to).filter(|_| moved.is_ok());
        let failures = in_parallel(&programs, |&program| {
            let resume =
                |gpu| tenant.link.ask::<(u64, usize)>(&Order::Resume { program, gpu, away: None });
            match resume(target) {
                Err(error) if error.code == Code::NotFound => None,
                Err(error) if target.is_some() && resume(None).is_ok() => Some(error),
                Err(error) => {
                    Some(error.code.because(format!("{error}, so it is still suspended")))
                }
                Ok(_) => None,
            }
        });
        let failures = moved.err().into_iter().chain(failures.into_iter().flatten().map(refusal));
        match failures.reduce(|first, next| first.cause.because(format!("{first}; {next}"))) {
            Some(failure) => Err(failure),
            None => Ok(Some(Drained {
                vm: tenant.name.clone(),
                to: AnyGpu::Own(to.clone()),
                programs,
                replaced: replacement.is_some(),
            })),
        }
    }

    fn replace(
        &self,
        tenant: &Tenant,
        index: usize,
        to: &Name,
        mut vacate: impl FnMut() -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let mut rounds = 1..=ROUNDS;
        loop {
            vacate()?;
            let _promising = self.promising.lock();
            self.check_replacement(tenant, index, to)?;
            match tenant.relocate(index, to, &self.gpus[to]) {
                Err(error) if error.code == Code::NotReady && rounds.next() != Some(ROUNDS) => {}
                relocated => return relocated.map_err(refusal),
            }
        }
    }

    fn check_replacement(&self, tenant: &Tenant, index: usize, to: &Name) -> Result<(), Refusal> {
        let mut vm = tenant.vm();
        if vm.gpus.contains(to) {
            return Err(Cause::InUse.because(format!("another drain has given it {to}")));
        }
        vm.gpus[index] = to.clone();
        self.check_room(&tenant.name, &vm)
    }
}

/// Each program moves or stays by itself.
fn send_abroad(
    tenant: &Tenant,
    index: usize,
    to: Option<&AnyGpu>,
    patience: Duration,
) -> Result<Drained, Refusal> {
    let report = tenant.report();
    let remotes = report.config.remote_gpus.iter().zip(report.config.gpus.len()..);
    let label = |remote: &RemoteGpu| AnyGpu::Remote(RemoteGpu { vm: None, ..remote.clone() });
    let allowed = (remotes.map(|(remote, gpu)| (label(remote), gpu)))
        .filter(|(remote, _)| to.is_none_or(|to| to == remote));
    // If none answers, the first says why.
    let chosen = allowed.min_by_key(|&(_, gpu)| report.remote_error(gpu).is_some());
    let (to, gpu) = chosen.ok_or_else(|| match to {
        Some(AnyGpu::Remote(to)) => Cause::NotFound.because(format!("it has no remote GPU {to}")),
        _ => {
            Cause::NoRoom.because("no other GPU suits its programs and has room for its guarantee")
        }
    })?;

    let mut programs = Vec::new();
    let send = |program| Order::SendAbroad { program, gpu, patience };
    for_all_on(tenant, index, MOVES_AT_ONCE, send, &mut programs)?;
    Ok(Drained { vm: tenant.name.clone(), to, programs, replaced: false })
}

/// Adds the programs for which `order` succeeds to `done`, also if it fails for others.
fn for_all_on(
    tenant: &Tenant,
    index: usize,
    at_once: usize,
    order: impl Fn(u64) -> Order + Sync,
    done: &mut Vec<u64>,
) -> Result<(), Refusal> {
    let VmStatus { gpus } = tenant.link.ask(&Order::Status).map_err(refusal)?;
    let running = gpus.get(index).map_or(&[][..], |gpu| &gpu.programs);
    let ask = |it: &ProgramStatus| (it.number, tenant.link.exchange(&order(it.number)));
    let mut outcome = Ok(());
    for (program, answer) in running.chunks(at_once).flat_map(|some| in_parallel(some, ask)) {
        match answer {
            Ok(Ok(IgnoredAny)) => done.push(program),
            // It has ended by itself.
            Ok(Err(error)) if matches!(error.code, Code::NotFound | Code::Disconnected) => {}
            Ok(Err(error)) | Err(error) => outcome = outcome.and(Err(refusal(error))),
        }
    }
    outcome
}
