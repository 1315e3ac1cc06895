//! Resident memory, measured in a process of its own.

use std::process::{Command, ExitCode};

use crate::measure::block_on;
use crate::row::{Row, Table, Target, Unit};
use crate::{churn, functions, preload};

pub const CHILD: &str = "--memory-of";
const ENTRIES: u64 = 1_000_000;

fn number_from(command: &mut Command) -> f64 {
    String::from_utf8(command.output().unwrap().stdout).unwrap().trim().parse().unwrap()
}

fn resident() -> f64 {
    1024.0
        * number_from(Command::new("ps").args([
            "-o",
            "rss=",
            "-p",
            &std::process::id().to_string(),
        ]))
}

/// How much a new process grows by when it holds `subject`.
pub fn growth(subject: &str) -> f64 {
    number_from(Command::new(std::env::current_exe().unwrap()).args([CHILD, subject]))
}

pub fn child(subject: &str) -> ExitCode {
    let (ours, moka) = (churn::ours(ENTRIES), functions::moka(ENTRIES));
    let fleet = subject.starts_with("redis:").then(|| preload::new_node(subject));
    let before = resident();
    block_on(async {
        match (subject, &fleet) {
            (_, Some(set)) => drop(set.snapshot().await.unwrap()),
            ("ours", _) => {
                for key in 0..ENTRIES {
                    churn::get(&ours, key).await;
                }
            }
            ("quick_cache", _) => {
                let quick = crate::measure::leak(crate::traces::Quick::new(ENTRIES));
                for key in 0..ENTRIES {
                    quick.get(key).await;
                }
            }
            _ => {
                for key in 0..ENTRIES {
                    moka.insert(key, key).await
                }
            }
        }
        moka.run_pending_tasks().await;
    });
    println!("{}", resident() - before);
    ExitCode::SUCCESS
}

pub fn rows(table: &mut Table) {
    let each = |subject| move || growth(subject) / ENTRIES as f64;
    table.add("Memory for each entry, `u64` to `u64`", || {
        Row::ours(each("ours"))
            .peer("moka", each("moka"))
            .peer("quick_cache", each("quick_cache"))
            .limit("key and value", || 16.0)
            .must(Target::Within("key and value", 124.0))
            .unit(Unit::Bytes)
            .rounds(1)
    });
}
