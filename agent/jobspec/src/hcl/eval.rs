//! Evaluating expressions, within a budget.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::type_expr;
use crate::diagnostic::{At, Fault, Result, Span, Warnings, fail};
use crate::functions::{self, Host};
use crate::limits::{MAX_DEPTH, MAX_WORK, STEP, check_weight, exceeded, too_deep};
use crate::syntax::{Call, Expr, ExprKind, For, Loop, Operator, Part, Reference, Step};
use crate::value::{Entries, Seq, SeqKind, Type, Value, unify};

/// The names that `for` and `dynamic` have bound, innermost first.
pub(super) type Scope<'a> = Option<&'a Binding<'a>>;

pub(super) struct Binding<'a> {
    pub name: &'a str,
    pub value: Value,
    pub outer: Scope<'a>,
}

/// What an expression may use, which depends on where it is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    /// A variable's value: no functions and no references.
    Constant,
    /// A validation's condition: no files, and no runtime references.
    Validation,
    Job,
}

pub(super) struct Evaluator {
    pub mode: Mode,
    pub inputs: Entries,
    pub locals: Entries,
    /// Locals that are declared and not yet evaluated.
    pub pending: BTreeSet<Rc<str>>,
    /// The pending local whose use stopped the last evaluation.
    pub wanted: RefCell<Option<Rc<str>>>,
    pub warnings: RefCell<Warnings>,
    home: Option<String>,
    work: Cell<usize>,
}

impl Host for Evaluator {
    fn charge(&self, work: usize) -> Result<()> {
        self.work.set(self.work.get().saturating_add(work));
        if self.work.get() > MAX_WORK {
            let fault = exceeded(format!(
                "evaluating the job takes more than the limit of {} steps",
                MAX_WORK / STEP
            ));
            return Err(fault.help("look for nested `for` expressions or `dynamic` blocks over long lists"));
        }
        Ok(())
    }

    fn home(&self) -> Option<&str> {
        self.home.as_deref()
    }
}

impl Evaluator {
    pub fn new(home: Option<String>) -> Evaluator {
        Evaluator {
            mode: Mode::Constant,
            inputs: Entries::new(),
            locals: Entries::new(),
            pending: BTreeSet::new(),
            wanted: RefCell::default(),
            warnings: RefCell::default(),
            home,
            work: Cell::new(0),
        }
    }

    pub fn warn(&self, warning: Fault) {
        self.warnings.borrow_mut().push(warning);
    }

    pub fn eval(&self, expr: &Expr, scope: Scope) -> Result<Value> {
        self.charge(STEP).at(expr.span)?;
        let value = self.dispatch(expr, scope).at(expr.span)?;
        check_weight(value.weight()).at(expr.span)?;
        if value.depth() > MAX_DEPTH { Err(too_deep(MAX_DEPTH).at(expr.span)) } else { Ok(value) }
    }

    /// Evaluates an expression, charges for handling the whole value, and converts it.
    pub fn eval_as<T>(
        &self,
        expr: &Expr,
        scope: Scope,
        convert: impl FnOnce(&Value) -> Result<T>,
    ) -> Result<T> {
        let value = self.eval(expr, scope)?;
        self.charge(value.weight()).and_then(|()| convert(&value)).at(expr.span)
    }

    /// Evaluates an expression whose failure can be ignored. The outer error is one that cannot.
    fn attempt(&self, expr: &Expr, scope: Scope) -> Result<Result<Value>> {
        match self.eval(expr, scope) {
            Err(fault) if fault.is_limit() || self.wanted.borrow().is_some() => Err(fault),
            // Making a message, with its suggestion, is not free.
            Err(fault) => self.charge(100 * STEP).map(|()| Err(fault)),
            Ok(value) => Ok(Ok(value)),
        }
    }

    fn dispatch(&self, expr: &Expr, scope: Scope) -> Result<Value> {
        match &expr.kind {
            ExprKind::Literal(value) => Ok(value.clone()),
            ExprKind::Wrapped(inner) => self.eval(inner, scope),
            ExprKind::Template(parts) => {
                let mut text = String::new();
                self.template(parts, scope, &mut text).map(|()| text.into())
            }
            ExprKind::Reference(reference) => self.reference(reference, expr.span, scope),
            ExprKind::Traverse(base, steps) => self.traverse(self.eval(base, scope)?, steps, scope),
            ExprKind::Call(call) => self.call(call, scope),
            ExprKind::Tuple(items) => self.each(items, scope).map(Value::tuple),
            ExprKind::Object(items) => self.object(items, scope),
            ExprKind::For(comprehension) => self.comprehension(comprehension, scope),
            ExprKind::Not(inner) => self.eval_as(inner, scope, |value| Ok((!value.to_bool()?).into())),
            ExprKind::Negate(inner) => {
                self.eval_as(inner, scope, |value| Ok(value.to_number()?.negate().into()))
            }
            ExprKind::Binary(first, rest) => self.binary(first, rest, scope),
            ExprKind::Conditional(parts) => self.conditional(parts, scope),
        }
    }

    fn each(&self, items: &[Expr], scope: Scope) -> Result<Vec<Value>> {
        items.iter().map(|item| self.eval(item, scope)).collect()
    }

    fn object(&self, items: &[(Expr, Expr)], scope: Scope) -> Result<Value> {
        let mut entries = Entries::new();
        for (key, value) in items {
            entries.insert(self.eval_as(key, scope, Value::to_text)?, self.eval(value, scope)?);
        }
        Ok(Value::object(entries))
    }

    fn template(&self, parts: &[Part], scope: Scope, out: &mut String) -> Result<()> {
        for part in parts {
            match part {
                Part::Text(text) => self.charge(text.len()).map(|()| out.push_str(text))?,
                Part::Value(expr) => out.push_str(&self.eval_as(expr, scope, |value| {
                    value.to_text().map_err(|fault| match value {
                        Value::Null(_) => fault.help("give it a value, or use `coalesce`"),
                        _ => fault.help("make a string of it with `join` or `jsonencode`"),
                    })
                })?),
                Part::If(condition, yes, no) => {
                    let chosen = if self.eval_as(condition, scope, Value::to_bool)? { yes } else { no };
                    self.template(chosen, scope, out)?;
                }
                Part::For(over, body) => {
                    self.iterate(over, scope, &mut |scope| self.template(body, scope, out))?
                }
            }
            check_weight(out.len())?;
        }
        Ok(())
    }

    fn iterate(&self, over: &Loop, scope: Scope, visit: &mut dyn FnMut(Scope) -> Result<()>) -> Result<()> {
        let pairs = self.eval(&over.collection, scope)?.pairs().at(over.collection.span)?;
        self.charge(pairs.len() * STEP)?;
        for (key, value) in pairs {
            let key = over.key.as_deref().map(|name| Binding { name, value: key, outer: scope });
            visit(Some(&Binding { name: &over.value, value, outer: key.as_ref().or(scope) }))?;
        }
        Ok(())
    }

    fn comprehension(&self, each: &For, scope: Scope) -> Result<Value> {
        let (mut items, mut groups) = (Vec::new(), BTreeMap::<Rc<str>, Vec<Value>>::new());
        self.iterate(&each.over, scope, &mut |scope| {
            if let Some(condition) = &each.condition
                && !self.eval_as(condition, scope, Value::to_bool)?
            {
                return Ok(());
            }
            let Some(key) = &each.key else {
                return self.eval(&each.value, scope).map(|item| items.push(item));
            };
            let name = self.eval_as(key, scope, Value::to_text)?;
            if !each.grouped && groups.contains_key(&name) {
                let fault = Fault::new(format!("two items have the key {name:?}")).at(key.span);
                return Err(fault.help("to collect them in a list, put `...` after the value"));
            }
            groups.entry(name).or_default().push(self.eval(&each.value, scope)?);
            Ok(())
        })?;
        let finish =
            |mut group: Vec<Value>| if each.grouped { Value::tuple(group) } else { group.swap_remove(0) };
        Ok(match each.key {
            Some(_) => Value::object(groups.into_iter().map(|(name, group)| (name, finish(group))).collect()),
            None => Value::tuple(items),
        })
    }

    fn reference(&self, reference: &Reference, span: Span, scope: Scope) -> Result<Value> {
        let Reference { root, steps, .. } = reference;
        if let Some(bound) =
            std::iter::successors(scope, |bound| bound.outer).find(|bound| bound.name == root)
        {
            return self.traverse(bound.value.clone(), steps, scope);
        }
        let (known, what) = match (root.as_str(), self.mode) {
            (_, Mode::Constant) => {
                return Err(Fault::new(format!("a variable's value cannot refer to `{root}`")).help(
                    "put text in double quotes, write `$${` for a literal `${`, or compute it in `locals`",
                ));
            }
            ("var", _) => (&self.inputs, "variable"),
            (_, Mode::Validation) => fail!("a validation can refer only to its own variable"),
            ("local", _) => (&self.locals, "local"),
            _ => return self.runtime_reference(reference, span, scope),
        };
        let name = match steps.first() {
            Some(Step::Attribute(name)) => name.text.as_str().into(),
            Some(Step::Index(key)) => self.eval_as(key, scope, Value::to_text)?,
            _ => {
                self.charge(known.len() * STEP)?;
                return self.traverse(Value::object(known.clone()), steps, scope);
            }
        };
        if let Some(value) = known.get(&name) {
            return self.traverse(value.clone(), &steps[1..], scope);
        }
        if what == "local" && self.pending.contains(&name) {
            self.wanted.replace(Some(name.clone()));
        }
        let declared = known.keys().chain(self.pending.iter().filter(|_| what == "local")).take(501);
        Err(Fault::new(format!("there is no {what} `{name}`"))
            .suggest(&name, declared.map(|name| &**name))
            .help(format!("declare it in a `{}` block", if what == "local" { "locals" } else { what })))
    }

    /// Any other name is for the client to fill in, and stays as text.
    fn runtime_reference(&self, reference: &Reference, span: Span, scope: Scope) -> Result<Value> {
        let Reference { root, runtime, .. } = reference;
        if reference.garbled {
            let warning = Fault::new(format!("because a `}}` follows it, Nomad reads this as `{runtime}`"));
            self.warn(warning.at(span).help("write `$${` in place of `${`"));
        }
        if let (Some(meant @ ("var" | "local")), 1..) = (root.strip_suffix('s'), reference.constant) {
            let warning = Fault::new(format!("nothing is named `{root}`, so this stays as text"));
            self.warn(warning.at(span).help(format!("did you mean `{meant}`?")));
        }
        self.charge(runtime.len())?;
        self.traverse(runtime.as_str().into(), &reference.steps[reference.constant..], scope)
    }

    fn traverse(&self, mut value: Value, steps: &[Step], scope: Scope) -> Result<Value> {
        for step in steps {
            self.charge(STEP)?;
            value = match step {
                Step::Attribute(name) => value.attribute(&name.text).at(name.span)?,
                Step::Index(key) => self.eval_as(key, scope, |key| value.index(key))?,
                Step::Splat(each) => self.splat(&value, each, scope)?,
            };
        }
        Ok(value)
    }

    fn splat(&self, value: &Value, each: &[Step], scope: Scope) -> Result<Value> {
        let (items, is_list) = match value {
            Value::Null(Type::List(_) | Type::Set(_) | Type::Tuple(_)) => {
                return Err(value.expected("a list"));
            }
            Value::Null(_) => (&[][..], false),
            Value::Seq(seq) => (&seq.items[..], seq.kind != SeqKind::Tuple),
            single => (std::slice::from_ref(single), false),
        };
        self.charge(value.weight())?;
        let items =
            items.iter().map(|item| self.traverse(item.clone(), each, scope)).collect::<Result<Vec<_>>>()?;
        Ok(if is_list {
            Value::list(items.first().map_or(Type::Any, Value::type_of), items)
        } else {
            Value::tuple(items)
        })
    }

    fn binary(&self, first: &Expr, rest: &[(Operator, Expr)], scope: Scope) -> Result<Value> {
        let (mut left, mut span) = (self.eval(first, scope)?, first.span);
        for (operator, operand) in rest {
            let right = self.eval(operand, scope)?;
            self.charge(left.weight() + right.weight())?;
            left = operate(*operator, (&left, span), (&right, operand.span))?;
            span = span.to(operand.span);
        }
        Ok(left)
    }

    /// The branch not taken may fail, but if it does not, it affects the result's type.
    fn conditional(&self, [condition, yes, no]: &[Expr; 3], scope: Scope) -> Result<Value> {
        let (taken, other) =
            if self.eval_as(condition, scope, Value::to_bool)? { (yes, no) } else { (no, yes) };
        let value = self.eval(taken, scope)?;
        let Ok(other) = self.attempt(other, scope)? else { return Ok(value) };
        self.charge(value.weight() + other.weight())?;
        match unify([&value.type_of(), &other.type_of()]) {
            Some(common) => value.convert(&common),
            None => {
                fail!("the two results have no type in common: {} and {}", value.describe(), other.describe())
            }
        }
    }

    fn call(&self, call: &Call, scope: Scope) -> Result<Value> {
        let name = call.name.text.as_str();
        if self.mode == Mode::Constant {
            return Err(
                Fault::new("a variable's value cannot call a function").help("compute it in `locals`")
            );
        }
        match (name, call.arguments.as_slice(), call.spread) {
            ("can", [argument], false) => return Ok(self.attempt(argument, scope)?.is_ok().into()),
            ("try", [others @ .., last], false) => {
                for argument in others {
                    if let Ok(value) = self.attempt(argument, scope)? {
                        return Ok(value);
                    }
                }
                return self.eval(last, scope);
            }
            ("convert", [value, to], false) => {
                let to = type_expr::constraint(to)?;
                let converted = self.eval_as(value, scope, |value| value.convert(&to))?;
                return self.charge(converted.weight() + to.weight()).map(|()| converted);
            }
            ("can" | "try" | "convert", ..) => {
                let usage = "write `can(expression)`, `try(expression, fallback)` or `convert(value, type)`";
                return Err(Fault::new(format!("wrong arguments for `{name}`")).help(usage));
            }
            _ => {}
        }
        let function = functions::find(name, self.mode == Mode::Job).at(call.name.span)?;
        let mut arguments = self.each(&call.arguments, scope)?;
        if let Some(last) = arguments.pop_if(|_| call.spread) {
            let Seq { items, .. } = last.as_seq()?;
            self.charge(items.len() * STEP)?;
            arguments.extend(items.iter().cloned());
        }
        function.call(&arguments, self)
    }
}

fn operate(operator: Operator, left: (&Value, Span), right: (&Value, Span)) -> Result<Value> {
    let bools = || Ok::<_, Fault>((left.0.to_bool().at(left.1)?, right.0.to_bool().at(right.1)?));
    let number = |(value, span): (&Value, Span)| {
        value.to_number().at(span).map_err(|fault| match (operator, value) {
            (Operator::Add, Value::String(_)) => fault.help("join strings with \"${a}${b}\""),
            _ => fault,
        })
    };
    let order = || Ok::<_, Fault>(number(left)?.compare(&number(right)?));
    Ok(match operator {
        Operator::Or => bools().map(|(left, right)| left || right)?.into(),
        Operator::And => bools().map(|(left, right)| left && right)?.into(),
        Operator::Equal => (left.0 == right.0).into(),
        Operator::NotEqual => (left.0 != right.0).into(),
        Operator::Less => order()?.is_lt().into(),
        Operator::LessOrEqual => order()?.is_le().into(),
        Operator::Greater => order()?.is_gt().into(),
        Operator::GreaterOrEqual => order()?.is_ge().into(),
        Operator::Add => number(left)?.add(&number(right)?)?.into(),
        Operator::Subtract => number(left)?.add(&number(right)?.negate())?.into(),
        Operator::Multiply => number(left)?.multiply(&number(right)?)?.into(),
        Operator::Divide => number(left)?.divide(&number(right)?)?.into(),
        Operator::Remainder => number(left)?.remainder(&number(right)?)?.into(),
    })
}
