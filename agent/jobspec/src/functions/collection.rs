//! Functions on lists, sets and maps.

use std::collections::HashSet;
use std::rc::Rc;

use super::{Arguments, Function, MANY, function};
use crate::diagnostic::{Fault, Result, fail};
use crate::limits::check_weight;
use crate::value::{Entries, SeqKind, Type, Value, unify};

pub(super) const FUNCTIONS: &[Function] = &[
    function("chunklist", 2..=2, chunklist),
    function("coalesce", 1..=MANY, coalesce),
    function("coalescelist", 1..=MANY, coalescelist),
    function("compact", 1..=1, compact),
    function("concat", 1..=MANY, concat),
    function("contains", 2..=2, contains),
    function("distinct", 1..=1, distinct),
    function("element", 2..=2, element),
    function("flatten", 1..=1, flatten),
    // Not Terraform's search: in Nomad this is `collection[key]`.
    function("index", 2..=2, |a| a.get(0, Ok)?.index(a.get(1, Ok)?)),
    function("keys", 1..=1, keys),
    function("length", 1..=1, |a| a.get(0, length)),
    function("lookup", 3..=3, lookup),
    function("merge", 0..=MANY, merge),
    function("setintersection", 1..=MANY, setintersection),
    function("setproduct", 2..=MANY, setproduct),
    function("setunion", 1..=MANY, |a| sets(a).map(|(of, sets)| Value::seq(SeqKind::Set(of), sets.concat()))),
    function("slice", 3..=3, slice),
    function("sort", 1..=1, sort),
    function("values", 1..=1, values),
    function("zipmap", 2..=2, zipmap),
];

fn chunklist(arguments: &Arguments) -> Result<Value> {
    let (of, items) = arguments.list(0, &Type::Any)?;
    let size = Some(arguments.count(1)?).filter(|size| *size > 0).unwrap_or(usize::MAX);
    let chunks = items.chunks(size).map(|chunk| Value::list(of.clone(), chunk.to_vec())).collect();
    Ok(Value::list(Type::List(Rc::new(of)), chunks))
}

/// Unlike Terraform's `coalesce`, this counts an empty string as a value.
fn coalesce(arguments: &Arguments) -> Result<Value> {
    let (_, values) = Value::convert_all(arguments.values, &Type::Any)?;
    values.into_iter().find(|value| !value.is_null()).ok_or_else(|| Fault::new("every argument is null"))
}

fn coalescelist(arguments: &Arguments) -> Result<Value> {
    let filled = arguments.all(|value| Ok(!value.is_null() && !value.as_ordered()?.items.is_empty()))?;
    let first = arguments.values.iter().zip(filled).find(|(_, filled)| *filled);
    first.map(|(list, _)| list.clone()).ok_or_else(|| Fault::new("every list is empty"))
}

fn compact(arguments: &Arguments) -> Result<Value> {
    let (of, mut items) = arguments.list(0, &Type::String)?;
    items.retain(|item| matches!(item, Value::String(text) if !text.is_empty()));
    Ok(Value::list(of, items))
}

fn concat(arguments: &Arguments) -> Result<Value> {
    let seqs = arguments.all(Value::as_ordered)?;
    let items: Vec<Value> = seqs.iter().flat_map(|seq| seq.items.iter().cloned()).collect();
    let elements = seqs.iter().map(|seq| if let SeqKind::List(of) = &seq.kind { Some(of) } else { None });
    match elements.collect::<Option<Vec<_>>>().and_then(unify) {
        Some(of) => Value::convert_all(&items, &of).map(|(of, items)| Value::list(of, items)),
        None => Ok(Value::tuple(items)),
    }
}

fn contains(arguments: &Arguments) -> Result<Value> {
    let wanted =
        arguments.get(1, |value| if value.is_null() { Err(value.expected("a value")) } else { Ok(value) })?;
    Ok(arguments.get(0, Value::as_seq)?.items.contains(wanted).into())
}

fn distinct(arguments: &Arguments) -> Result<Value> {
    let ((of, mut items), mut seen) = (arguments.list(0, &Type::Any)?, HashSet::new());
    items.retain(|item| seen.insert(item.set_key()));
    Ok(Value::list(of, items))
}

fn element(arguments: &Arguments) -> Result<Value> {
    let items = &arguments.get(0, Value::as_ordered)?.items;
    match arguments.int(1)?.checked_rem_euclid(items.len() as i64) {
        Some(index) => Ok(items[index as usize].clone()),
        None => fail!("the list is empty"),
    }
}

fn flatten(arguments: &Arguments) -> Result<Value> {
    fn leaves(items: &[Value], out: &mut Vec<Value>) {
        for item in items {
            match item {
                Value::Seq(seq) => leaves(&seq.items, out),
                leaf => out.push(leaf.clone()),
            }
        }
    }
    let mut flat = Vec::new();
    leaves(&arguments.get(0, Value::as_seq)?.items, &mut flat);
    Ok(Value::tuple(flat))
}

fn keys(arguments: &Arguments) -> Result<Value> {
    let dict = arguments.get(0, Value::as_dict)?;
    let kind = dict.element.as_ref().map_or(SeqKind::Tuple, |_| SeqKind::List(Type::String));
    Ok(Value::seq(kind, dict.entries.keys().cloned().map(Value::String).collect()))
}

fn values(arguments: &Arguments) -> Result<Value> {
    let dict = arguments.get(0, Value::as_dict)?;
    let kind = dict.element.clone().map_or(SeqKind::Tuple, SeqKind::List);
    Ok(Value::seq(kind, dict.entries.values().cloned().collect()))
}

fn length(value: &Value) -> Result<Value> {
    match value {
        Value::Seq(seq) => Ok((seq.items.len() as i64).into()),
        Value::Dict(dict) if dict.element.is_some() => Ok((dict.entries.len() as i64).into()),
        _ => Err(value
            .expected("a list or a map")
            .help("use `strlen` for a string, `length(keys(...))` for an object")),
    }
}

fn lookup(arguments: &Arguments) -> Result<Value> {
    let dict = arguments.get(0, Value::as_dict)?;
    let default = arguments.get(2, |default| match default {
        Value::Null(_) => Err(default.expected("a default").help("for null, write `try(map[key], null)`")),
        _ => arguments
            .host
            .charge(default.weight())
            .and_then(|()| default.convert(dict.element.as_ref().unwrap_or(&Type::Any))),
    })?;
    Ok(dict.entries.get(&arguments.text(1)?).cloned().unwrap_or(default))
}

fn merge(arguments: &Arguments) -> Result<Value> {
    let dicts = arguments.all(|value| if value.is_null() { Ok(None) } else { value.as_dict().map(Some) })?;
    let dicts: Vec<_> = dicts.into_iter().flatten().collect();
    let mut merged = Entries::new();
    merged.extend(dicts.iter().flat_map(|dict| dict.entries.clone()));
    let element = dicts.first().and_then(|first| first.element.clone());
    Ok(Value::dict(element.filter(|of| dicts.iter().all(|dict| dict.element.as_ref() == Some(of))), merged))
}

/// The items of each argument, all converted to one type.
fn sets(arguments: &Arguments) -> Result<(Type, Vec<Vec<Value>>)> {
    let lists = lists(arguments)?;
    let of =
        unify(lists.iter().map(|(of, _)| of)).ok_or_else(|| Fault::new("the sets have no type in common"))?;
    let converted =
        lists.iter().map(|(_, items)| Ok(Value::convert_all(items, &of)?.1)).collect::<Result<_>>()?;
    Ok((of, converted))
}

fn lists(arguments: &Arguments) -> Result<Vec<(Type, Vec<Value>)>> {
    (0..arguments.values.len()).map(|index| arguments.list(index, &Type::Any)).collect()
}

fn setintersection(arguments: &Arguments) -> Result<Value> {
    let (of, sets) = sets(arguments)?;
    let common = sets.into_iter().reduce(|mut common, set| {
        let keys: HashSet<String> = set.iter().map(Value::set_key).collect();
        common.retain(|item| keys.contains(&item.set_key()));
        common
    });
    Ok(Value::seq(SeqKind::Set(of), common.unwrap_or_default()))
}

fn setproduct(arguments: &Arguments) -> Result<Value> {
    let lists = lists(arguments)?;
    let rows = lists.iter().map(|(_, items)| items.len()).fold(1, usize::saturating_mul);
    let heaviest_row: usize =
        lists.iter().filter_map(|(_, items)| items.iter().map(Value::weight).max()).sum();
    check_weight(rows.saturating_mul(heaviest_row))?;
    let row = |mut number: usize| {
        let pick = |(_, items): &(Type, Vec<Value>)| {
            let item = items[number % items.len()].clone();
            number /= items.len();
            item
        };
        let mut row: Vec<Value> = lists.iter().rev().map(pick).collect();
        row.reverse();
        Value::tuple(row)
    };
    let of = Type::Tuple(lists.iter().map(|(of, _)| of.clone()).collect());
    let ordered = arguments.values.iter().all(|value| value.as_ordered().is_ok());
    Ok(Value::seq(if ordered { SeqKind::List(of) } else { SeqKind::Set(of) }, (0..rows).map(row).collect()))
}

fn slice(arguments: &Arguments) -> Result<Value> {
    let (seq, start, end) = (arguments.get(0, Value::as_ordered)?, arguments.count(1)?, arguments.count(2)?);
    match seq.items.get(start..end) {
        Some(items) => Ok(Value::seq(seq.kind.clone(), items.to_vec())),
        None => fail!("{start} to {end} is not within a list of {}", seq.items.len()),
    }
}

fn sort(arguments: &Arguments) -> Result<Value> {
    let mut texts = arguments.texts(0)?;
    texts.sort_unstable();
    Ok(Value::strings(texts))
}

fn zipmap(arguments: &Arguments) -> Result<Value> {
    let (keys, values) = (arguments.texts(0)?, arguments.get(1, Value::as_ordered)?);
    if keys.len() != values.items.len() {
        fail!("there are {} keys and {} values", keys.len(), values.items.len());
    }
    let element = if let SeqKind::List(of) = &values.kind { Some(of.clone()) } else { None };
    Ok(Value::dict(element, keys.into_iter().zip(values.items.iter().cloned()).collect()))
}
