//! One comparison: its contenders, its targets, and its line in the table.

use std::process::ExitCode;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Ours,
    Peer,
    /// The least work that could do the job.
    Limit,
}

/// What a measurement is of. Less is always better.
#[derive(Clone, Copy, Default)]
pub enum Unit {
    #[default]
    Nanoseconds,
    Bytes,
    Percent,
}

/// What ours must reach.
#[derive(Clone, Copy)]
pub enum Target {
    /// This many times better than the best peer.
    Peers(f64),
    /// This many times better than one contender.
    Against(&'static str, f64),
    /// No more than this much above one contender.
    Within(&'static str, f64),
}

type Contender = (&'static str, Role, Box<dyn FnMut() -> f64>);

#[derive(Default)]
pub struct Row {
    contenders: Vec<Contender>,
    targets: Vec<Target>,
    unit: Unit,
    rounds: Option<usize>,
    #[expect(dead_code)]
    held: Option<Box<dyn std::any::Any>>,
}

impl Row {
    fn with(
        mut self,
        name: &'static str,
        role: Role,
        measure: impl FnMut() -> f64 + 'static,
    ) -> Self {
        self.contenders.push((name, role, Box::new(measure)));
        self
    }

    pub fn ours(measure: impl FnMut() -> f64 + 'static) -> Self {
        Self::default().with("ours", Role::Ours, measure)
    }

    pub fn peer(self, name: &'static str, measure: impl FnMut() -> f64 + 'static) -> Self {
        self.with(name, Role::Peer, measure)
    }

    pub fn limit(self, name: &'static str, measure: impl FnMut() -> f64 + 'static) -> Self {
        self.with(name, Role::Limit, measure)
    }

    pub fn must(mut self, target: Target) -> Self {
        self.targets.push(target);
        self
    }

    pub fn unit(self, unit: Unit) -> Self {
        Self { unit, ..self }
    }

    /// Keeps a server for as long as the row.
    pub fn holding(self, server: impl std::any::Any) -> Self {
        Self { held: Some(Box::new(server)), ..self }
    }

    pub fn rounds(self, rounds: usize) -> Self {
        Self { rounds: Some(rounds), ..self }
    }

    /// Each contender's median. They take turns, so that a noisy moment falls on all of them.
    fn medians(&mut self) -> Vec<(&'static str, Role, f64)> {
        let mut samples = vec![Vec::new(); self.contenders.len()];
        for _ in 0..self.rounds.unwrap_or(15) {
            for ((.., measure), samples) in self.contenders.iter_mut().zip(&mut samples) {
                samples.push(measure());
            }
        }
        self.contenders
            .iter()
            .zip(samples)
            .map(|((name, role, _), samples)| (*name, *role, median(samples)))
            .collect()
    }
}

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

impl Unit {
    fn show(self, value: f64) -> String {
        let (step, units): (f64, &[&str]) = match self {
            Self::Nanoseconds => (1000.0, &[" ns", " µs", " ms", " s"]),
            Self::Bytes => (1024.0, &[" B", " KiB", " MiB", " GiB"]),
            Self::Percent => (1000.0, &["%"]),
        };
        let power = (value.max(1.0).log(step) as usize).min(units.len() - 1);
        let scaled = value / step.powi(power as i32);
        let decimals = [100.0, 10.0].iter().filter(|bound| scaled < **bound).count();
        format!("{scaled:.decimals$}{}", units[power])
    }
}

/// Prints itself as Markdown, a row at a time.
pub struct Table {
    filter: String,
    rows: usize,
    missed: Vec<String>,
    /// Of the best peer to ours, for the rows that have a peer.
    pub ratios: Vec<(String, f64)>,
}

impl Table {
    pub fn new(filter: String) -> Self {
        println!(
            "| Work | Ours | Best peer | Ratio | Limit | Must reach | Other peers |\n|---|--:|---|--:|---|---|---|"
        );
        Self { filter: filter.to_lowercase(), rows: 0, missed: Vec::new(), ratios: Vec::new() }
    }

    /// `make` runs only if the row is wanted.
    pub fn add(&mut self, name: impl Into<String>, make: impl FnOnce() -> Row) {
        let name = name.into();
        if !self.filter.split('|').any(|filter| name.to_lowercase().contains(filter)) {
            return;
        }
        let mut row = make();
        let mut medians = row.medians();
        let ours = medians[0].2;
        medians.sort_by(|a, b| a.2.total_cmp(&b.2));
        let of = |role| medians.iter().filter(move |found| found.1 == role);
        let named = |name| medians.iter().find(|found| found.0 == name).unwrap().2;
        let show = |found: &(&str, Role, f64)| format!("{} {}", found.0, row.unit.show(found.2));
        let ratio = of(Role::Peer).next().map(|best| best.2 / ours);

        let targets = row.targets.iter().map(|target| {
            let (text, is_met) = match *target {
                Target::Peers(times) => (format!("{times}x"), ratio >= Some(times)),
                Target::Against(other, times) => {
                    (format!("{times:.2}x {other}"), named(other) / ours >= times)
                }
                Target::Within(other, margin) => {
                    (format!("{other} + {margin}"), ours <= named(other) + margin)
                }
            };
            self.missed.extend((!is_met).then(|| format!("{name}: {text}")));
            text.replace(".00x", "x") + if is_met { "" } else { " MISSED" }
        });
        let cells = [
            name.clone(),
            row.unit.show(ours),
            of(Role::Peer).take(1).map(show).collect(),
            ratio.map(|ratio| format!("{ratio:.2}x")).unwrap_or_default(),
            of(Role::Limit).map(show).collect::<Vec<_>>().join(", "),
            targets.collect::<Vec<_>>().join(", "),
            of(Role::Peer).skip(1).map(show).collect::<Vec<_>>().join(", "),
        ];
        println!("| {} |", cells.join(" | "));
        self.ratios.extend(ratio.map(|ratio| (name, ratio)));
        self.rows += 1;
    }

    pub fn verdict(&self) -> ExitCode {
        self.missed.iter().for_each(|missed| eprintln!("Missed: {missed}"));
        if self.rows == 0 {
            eprintln!("No row's name contains `{}`.", self.filter);
        }
        if self.rows > 0 && self.missed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }
}
