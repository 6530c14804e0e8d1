//! A JSON object whose keys must all be accounted for, so that no setting is ignored without a word.

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Failure, Result, first_few};

/// The key under which diffusers' configs say what they describe.
pub(crate) const CLASS_KEY: &str = "_class_name";

/// diffc knows every setting that this version of diffusers has for the classes that it implements.
const KNOWN_DIFFUSERS: (u32, u32) = (0, 43);
/// Keys in published configs that are known to mean nothing. `EMAModel` saves the first seven among its network's, and
/// the last two are from schedulers of 2022.
const KNOWN_STRAYS: [&str; 9] = [
    "decay",
    "inv_gamma",
    "min_decay",
    "optimization_step",
    "power",
    "update_after_step",
    "use_ema_warmup",
    "predict_epsilon",
    "timestep_values",
];

/// What is wrong with one setting's value.
pub(crate) struct Problem {
    pub(crate) key: &'static str,
    pub(crate) words: String,
    /// The most that the value may be, where it is past that.
    pub(crate) limit: Option<usize>,
}

#[derive(Clone, Debug)]
pub(crate) struct Config {
    /// Where the settings come from, for messages.
    origin: String,
    unread: Map<String, Value>,
    /// Whether it is a section of a description. People edit those, so an unknown key there is likely a slip.
    is_section: bool,
    /// The keys that it or any copy of it has found to be no settings.
    strays: Rc<RefCell<Vec<String>>>,
}

impl Config {
    pub(crate) fn new(origin: impl Into<String>, settings: Map<String, Value>) -> Self {
        Self { origin: origin.into(), unread: settings, is_section: false, strays: Rc::default() }
    }

    pub(crate) fn read(path: &Path) -> Result<Self> {
        Self::parse(path, &super::read_text(path)?)
    }

    pub(crate) fn parse(path: &Path, text: &str) -> Result<Self> {
        // Python writes a bare -Infinity, as DPM-Solver's `lambda_min_clipped`. This keeps its width.
        let settings: Map<String, Value> =
            serde_json::from_str(&text.replace(": -Infinity", ":  \"-inf\"   "))
                .map_err(|error| Failure::model(format!("{path:?} is not a JSON object: {error}")))?;
        if let (1, Some(answer)) = (settings.len(), settings.get("error")) {
            return Err(Failure::model(format!("{path:?} is a server's error, {answer}. Download it again")));
        }
        Ok(Self::new(format!("{path:?}"), settings))
    }

    /// The settings that have not been read, without strays, and without diffusers' notes other than the class.
    pub(crate) fn to_json(&self) -> Value {
        let kept = self.unread.iter().filter(|(key, _)| !key.starts_with('_') || *key == CLASS_KEY);
        let kept = kept.filter(|(key, _)| !self.strays.borrow().contains(key));
        kept.map(|(key, value)| (key.clone(), value.clone())).collect()
    }

    pub(crate) fn origin(&self) -> &str {
        &self.origin
    }

    pub(crate) fn set(&mut self, key: &str, value: Value) {
        self.unread.insert(key.into(), value);
    }

    pub(crate) fn has(&self, key: &str) -> bool {
        self.unread.contains_key(key)
    }

    /// A setting, or `default` where the key is absent. `null` is a value like any other.
    pub(crate) fn take<T: DeserializeOwned>(&mut self, key: &str, default: T) -> Result<T> {
        let value = self.peek(key, default);
        self.unread.shift_remove(key);
        value
    }

    /// As [`Self::take`], but the setting stays unread.
    pub(crate) fn peek<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        let Some(value) = self.unread.get(key) else { return Ok(default) };
        T::deserialize(value).map_err(|error| self.unsupported(key, value, &error.to_string()))
    }

    /// The same settings, under another name in messages.
    pub(crate) fn called(&self, origin: &str) -> Self {
        Self::new(origin, self.unread.clone())
    }

    /// A nested object.
    pub(crate) fn section(&mut self, key: &str) -> Result<Option<Self>> {
        let origin = format!("`{key}` in {}", self.origin);
        Ok(self.take(key, None)?.map(|settings| Self { is_section: true, ..Self::new(origin, settings) }))
    }

    /// A setting that has to be absent or one of `allowed`.
    pub(crate) fn require(&mut self, key: &str, allowed: &[Value]) -> Result<()> {
        match self.unread.shift_remove(key) {
            Some(value) if !allowed.contains(&value) => {
                let allowed: Vec<String> = allowed.iter().map(Value::to_string).collect();
                Err(self.unsupported(key, &value, &format!("expected {}", allowed.join(" or "))))
            }
            _ => Ok(()),
        }
    }

    /// Settings that have no effect on the result.
    pub(crate) fn ignore(&mut self, keys: &[&str]) {
        self.unread.retain(|key, _| !keys.contains(&key.as_str()));
    }

    /// Fails on any setting that is left. Keys that start with `_` are diffusers' own notes.
    pub(crate) fn finish(&self) -> Result<()> {
        match self.unread.iter().find(|(key, _)| !key.starts_with('_')) {
            Some((key, value)) => Err(self.unsupported(key, value, "no such setting is known")),
            None => Ok(()),
        }
    }

    /// Ignores the keys that are left, as diffusers does, and says so. It still fails on an unknown one in a description,
    /// or in a config of a later diffusers, where it may have a meaning.
    pub(crate) fn finish_as_diffusers(&mut self, assumptions: &mut Vec<String>) -> Result<()> {
        let strays: Vec<String> = self.unread.keys().filter(|key| !key.starts_with('_')).cloned().collect();
        if !strays.is_empty() {
            let keys = first_few(strays.iter().map(|key| format!("{key:?}")));
            assumptions
                .push(format!("these keys are no settings, and have no effect, as in diffusers: {keys}"));
        }
        self.strays.replace(strays);
        self.ignore(&KNOWN_STRAYS);
        let is_later = self.diffusers_version().is_some_and(|version| version > KNOWN_DIFFUSERS);
        if self.is_section || is_later { self.finish() } else { Ok(()) }
    }

    /// The major and minor numbers of the diffusers that saved it.
    pub(crate) fn diffusers_version(&self) -> Option<(u32, u32)> {
        let mut numbers = self.unread.get("_diffusers_version")?.as_str()?.split('.');
        Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
    }

    pub(crate) fn invalid(&self, problem: &str) -> Failure {
        Failure::model(format!("{}: {problem}", self.origin))
    }

    pub(crate) fn refuse(&self, Problem { key, words, limit }: Problem) -> Failure {
        let failure = self.invalid(&format!("{key:?} {words}")).with_setting(key);
        match limit {
            Some(limit) => failure.with_limit(limit as u64),
            None => failure,
        }
    }

    fn unsupported(&self, key: &str, value: &Value, detail: &str) -> Failure {
        let shorten = |text: &str| text.chars().take(160).collect::<String>();
        self.invalid(&format!(
            "{key:?} is {}, which diffc does not implement ({})",
            shorten(&value.to_string()),
            shorten(detail)
        ))
        .with_setting(key)
    }
}
