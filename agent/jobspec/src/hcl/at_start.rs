//! The expressions that a driver's `config` may hold until its task starts, such as `${NOMAD_ALLOC_INDEX + 1}`.

use super::eval::{Evaluator, Mode};
use crate::syntax::{Expr, ExprKind, Part, Step, parse_expression};
use crate::value::Value;

/// With no loops and these functions, the work is bounded by this length and by the values that are looked up.
const MAX_BYTES: usize = 1024;
const FUNCTIONS: [&str; 12] = [
    "abs",
    "coalesce",
    "concat",
    "jsondecode",
    "jsonencode",
    "length",
    "lower",
    "max",
    "min",
    "strlen",
    "substr",
    "upper",
];

type Lookup<'a> = dyn FnMut(&str) -> Option<String> + 'a;

/// Evaluates what stands between `${` and `}`. `None` if it is no expression, or refers to nothing that is known.
pub fn evaluate_at_start(text: &str, lookup: &mut Lookup<'_>) -> Option<String> {
    let mut expression = parse_expression(Some(text).filter(|text| text.len() <= MAX_BYTES)?).ok()?;
    let mut has_reference = false;
    fill_in(&mut expression, &mut |name| lookup(name).inspect(|_| has_reference = true))?;
    let mut evaluator = Evaluator::new(None);
    evaluator.mode = Mode::Validation;
    has_reference
        .then(|| evaluator.eval_as(&expression, None, Value::to_text).ok())?
        .map(|text| text.to_string())
}

/// Replaces each reference with its value.
fn fill_in(expression: &mut Expr, lookup: &mut Lookup<'_>) -> Option<()> {
    let inner: Vec<&mut Expr> = match &mut expression.kind {
        ExprKind::Reference(reference) => {
            let step = |step: &Step| match step {
                Step::Attribute(name) => Some(format!(".{}", name.text)),
                Step::Index(Expr { kind: ExprKind::Literal(key), .. }) => {
                    Some(format!(".{}", key.to_text().ok()?))
                }
                _ => None,
            };
            let steps: String = reference.steps.iter().map(step).collect::<Option<_>>()?;
            expression.kind = ExprKind::Literal(lookup(&format!("{}{steps}", reference.root))?.into());
            Vec::new()
        }
        ExprKind::Literal(_) => Vec::new(),
        ExprKind::Template(parts) if parts.iter().all(|part| matches!(part, Part::Text(_))) => Vec::new(),
        ExprKind::Wrapped(inner) | ExprKind::Not(inner) | ExprKind::Negate(inner) => vec![inner],
        ExprKind::Traverse(inner, steps) => {
            let indexes = steps.iter_mut().map(|step| match step {
                Step::Attribute(_) => Some(None),
                Step::Index(index) => Some(Some(index)),
                Step::Splat(_) => None,
            });
            indexes.collect::<Option<Vec<_>>>()?.into_iter().flatten().chain([&mut **inner]).collect()
        }
        ExprKind::Call(call) if FUNCTIONS.contains(&&*call.name.text) => call.arguments.iter_mut().collect(),
        ExprKind::Tuple(items) => items.iter_mut().collect(),
        ExprKind::Conditional(parts) => parts.iter_mut().collect(),
        ExprKind::Binary(first, rest) => {
            [&mut **first].into_iter().chain(rest.iter_mut().map(|(_, it)| it)).collect()
        }
        _ => return None,
    };
    inner.into_iter().try_for_each(|inner| fill_in(inner, lookup))
}
