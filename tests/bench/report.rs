//! Medians, spreads and ratios, as text.

use std::time::Duration;

use taskward_tests::read;

pub fn machine() {
    let cpu = read("/proc/cpuinfo");
    let model = cpu.lines().find_map(|line| line.strip_prefix("model name")?.split(':').nth(1));
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let cgroups = if read("/proc/mounts").contains(" cgroup ") { "hybrid" } else { "unified" };
    let kernel = read("/proc/sys/kernel/osrelease");
    println!("{cores} cores of{}, Linux {}, {cgroups} cgroups", model.unwrap_or(" ?"), kernel.trim());
}

pub fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

pub fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let place = (sorted.len() - 1) as f64 * share;
    let (below, above) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
    below + (above - below) * place.fract()
}

/// With about three significant digits.
pub fn figure(value: f64) -> String {
    let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 3.0) as usize;
    format!("{value:.decimals$}")
}

/// One measure. Each row is compared with the first.
pub struct Table {
    title: String,
    rows: Vec<(String, Vec<f64>)>,
}

impl Table {
    pub fn new(title: impl Into<String>) -> Self {
        Self { title: title.into(), rows: Vec::new() }
    }

    pub fn add(&mut self, name: impl ToString, samples: impl IntoIterator<Item = f64>) {
        let name = name.to_string();
        match self.rows.iter_mut().find(|(known, _)| *known == name) {
            Some((_, known)) => known.extend(samples),
            None => self.rows.push((name, samples.into_iter().collect())),
        }
    }

    pub fn print(&self) {
        let Some((first, base)) = self.rows.first() else { return };
        println!("\n{}", self.title);
        println!(
            "  {:26}{:>9}{:>9}{:>9}{:>9}{:>5}{:>14}{:>14}",
            "", "median", "least", "p99", "most", "n", "first / this", "first - this"
        );
        for (name, samples) in &self.rows {
            let [median, least, p99, most] =
                [0.5, 0.0, 0.99, 1.0].map(|share| figure(quantile(samples, share)));
            let (base, own) = (quantile(base, 0.5), quantile(samples, 0.5));
            let compared = match name == first {
                true => String::new(),
                false if own == 0.0 => format!("{:>28}", figure(base)),
                false => format!("{:>14.3}{:>14}", base / own, figure(base - own)),
            };
            println!("  {name:26}{median:>9}{least:>9}{p99:>9}{most:>9}{:>5}{compared}", samples.len());
        }
    }
}

/// In milliseconds.
pub fn timed(act: impl FnOnce()) -> f64 {
    let began = std::time::Instant::now();
    act();
    millis(began.elapsed())
}
