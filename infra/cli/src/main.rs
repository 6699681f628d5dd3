//! The `a2a-gateway` command: operates a gateway, and runs one with `serve` or `dev`.

mod args;
mod commands;
mod config;
mod console;
mod dev;
mod host;
mod serve;
mod target;
mod terminal;
mod views;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use futures_util::future::OptionFuture;
use postgres::Notices;

use crate::args::{Args, Command, OperatorCommand};
use crate::commands::{
    apply, approvals, audit, card_key, check_token, doctor, files, peers, preflight, rekey, send,
    tasks, tenants, usage,
};
use crate::target::{Deployment, Target};
use crate::terminal::OutputFormat;

/// With it, `serve` takes less CPU, and less memory for long streams.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main]
async fn main() -> ExitCode {
    let args = Args::parse();
    match run(args).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", domain::text::spelled_out(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

async fn run(Args { target, json, command }: Args) -> Result<()> {
    let out = OutputFormat { json };
    match command {
        Command::Dev(options) => dev::run(&target, &options).await,
        Command::Serve(options) => serve::run(&target, options).await,
        Command::Init { file } => files::init(&file, out),
        Command::Check { .. } if target.stack.is_some() => args::misuse(
            "`check` reads only the file; to check it against a stack, use `apply FILE --dry-run`",
        ),
        Command::Check { file } => match target.database() {
            Some(_) => files::check(&file, &Deployment::self_hosted(), out),
            None => files::check(&file, &Deployment::local(), out),
        },
        Command::Preflight { file } => match &target.stack {
            Some(stack) => preflight::run(stack, file.as_deref(), out).await,
            None => args::misuse("`preflight` needs --stack NAME"),
        },
        Command::Schema => files::schema(),
        Command::ImportOpenclaw { file } => files::import_openclaw(&file, out),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::command(), "a2a-gateway", &mut script);
            terminal::print(&String::from_utf8(script)?);
            Ok(())
        }
        Command::Send(options) => send::run(&target, options, out).await,
        Command::Operator(command) => {
            let target = Target::open(&target).await?;
            let notices = target.database().map(|database| database.notices.clone());
            let outcome = operate(target, command, out).await;
            OptionFuture::from(notices.as_deref().map(Notices::flush)).await;
            outcome
        }
    }
}

async fn operate(target: Target, command: OperatorCommand, out: OutputFormat) -> Result<()> {
    if let Some(database) =
        target.database().filter(|_| !matches!(command, OperatorCommand::Apply { .. }))
    {
        database.ensure_tables()?;
    }
    // A mistyped tenant must not look like an empty one.
    if !matches!(
        command,
        OperatorCommand::Apply { .. }
            | OperatorCommand::Tenant(_)
            | OperatorCommand::Rekey
            | OperatorCommand::Audit(_)
            | OperatorCommand::Usage { .. }
    ) {
        target.operator.config().await?;
    }
    if command.writes() {
        target.ensure_format_is_read().await?;
    }
    match command {
        OperatorCommand::Apply { file, dry_run, yes } => {
            apply::run(target, &file, dry_run, yes, out).await
        }
        OperatorCommand::Peer(command) => peers::run(&target, command, out).await,
        OperatorCommand::Tenant(command) => tenants::run(target, command, out).await,
        OperatorCommand::Tasks(command) => tasks::run(&target, command, out).await,
        OperatorCommand::Approvals(command) => approvals::run(&target, command, out).await,
        OperatorCommand::Doctor { peer, deep } => doctor::run(&target, peer, deep, out).await,
        OperatorCommand::Audit(query) => audit::run(&target, query, out).await,
        OperatorCommand::Usage { query, by, csv } => {
            usage::run(&target, query, &by, csv, out).await
        }
        OperatorCommand::CheckToken => check_token::run(&target, out).await,
        OperatorCommand::RotateCardKey { now } => card_key::rotate(&target, now, out).await,
        OperatorCommand::Rekey => rekey::run(&target, out).await,
        OperatorCommand::Console { port } => console::run(target, port, out).await,
    }
}
