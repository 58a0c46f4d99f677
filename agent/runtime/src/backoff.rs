//! A growing delay between attempts at something that keeps failing.

use std::time::Duration;

#[derive(Default)]
pub struct Backoff(u32);

impl Backoff {
    pub async fn pause(&mut self) {
        self.0 = (self.0 + 1).min(5);
        tokio::time::sleep((Duration::from_millis(250) * (1 << self.0)).mul_f64(0.5 + fastrand::f64() / 2.0))
            .await;
    }
}
