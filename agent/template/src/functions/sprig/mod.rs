//! Sprig's functions, whose names start with `sprig_`. Those that do what one of consul-template's does are beside that.

mod collections;
mod crypto;
mod math;
mod strings;
mod urls;
mod values;
mod versions;

use super::Table;
use crate::arguments::Function;

pub(super) fn add(table: &mut Table) {
    [collections::add, crypto::add, math::add, strings::add, urls::add, values::add, versions::add]
        .iter()
        .for_each(|add| add(&mut Sprig(table)));
}

struct Sprig<'a>(&'a mut Table);

impl Sprig<'_> {
    fn add<A>(&mut self, names: &str, function: impl Function<A> + 'static) {
        self.0.add(
            &names.split(' ').map(|name| format!("sprig_{name}")).collect::<Vec<_>>().join(" "),
            function,
        );
    }
}
