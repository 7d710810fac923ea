//! The formats that are enforced, each written from the grammar in its RFC and narrowed to what common validators accept.

use std::sync::{LazyLock, Mutex};

use rustc_hash::FxHashMap;

use super::{Pattern, regex_format};
use crate::grammar::llguidance::lock;
use crate::grammar::schema::decimal::{Decimal, Divisor};
use crate::grammar::schema::term::{Assertion, Count, Id, Kind, Terms};

const MAX_HOSTNAME_LENGTH: u64 = 253;
const HEX: &str = "[0-9A-Fa-f]";
/// What an IRI may contain beyond a URI's characters.
const INTERNATIONAL: &str = r"\xA0-\uD7FF\uF900-\uFDCF\uFDF0-\uFFEF\u{10000}-\u{EFFFD}";
const BASE64: &str = "[A-Za-z0-9+/]";
const IPV4_OCTET: &str = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
const POINTER: &str = "(/([^/~]|~[01])*)*";

static PATTERN_CACHE: LazyLock<Mutex<FxHashMap<String, Pattern>>> = LazyLock::new(Mutex::default);

/// The terms that a format stands for. An unknown format has none.
pub fn add_format_terms(name: &str, terms: &mut Terms) -> Vec<Id> {
    let create_integer_range = |min: i64, max: i64| {
        let [min, max] = [min, max].map(|bound| Decimal::parse(&bound.to_string()));
        vec![Assertion::MultipleOf(Divisor::ONE), Assertion::AtLeast(min), Assertion::AtMost(max)]
    };
    let mut assertions = match name {
        "int32" => create_integer_range(i32::MIN.into(), i32::MAX.into()),
        "int64" => create_integer_range(i64::MIN, i64::MAX),
        _ => get_pattern(name).into_iter().map(Assertion::Pattern).collect(),
    };
    if matches!(name, "hostname" | "idn-hostname") {
        assertions.push(Assertion::Size(Kind::String, Count::at_most(MAX_HOSTNAME_LENGTH)));
    }
    assertions.into_iter().map(|assertion| terms.add_assertion(assertion)).collect()
}

fn get_pattern(name: &str) -> Option<Pattern> {
    let mut cache = lock(&PATTERN_CACHE);
    if !cache.contains_key(name) {
        let source = format!("^({})$", build_format_source(name)?);
        let mut pattern = Pattern::new(&source).expect("the formats are valid patterns");
        if name == "regex" {
            pattern = pattern.with_predicate("(regex", regex_format::check_ranges_and_names);
        }
        cache.insert(name.into(), pattern);
    }
    cache.get(name).cloned()
}

fn build_format_source(name: &str) -> Option<String> {
    Some(match name {
        "date" => build_date_pattern(),
        "time" => build_time_pattern(true),
        "iso-time" => build_time_pattern(false),
        "date-time" => format!("{}[Tt]{}", build_date_pattern(), build_time_pattern(true)),
        "iso-date-time" => format!("{}[Tt ]{}", build_date_pattern(), build_time_pattern(false)),
        "duration" => build_duration_pattern(),
        "email" => build_email_pattern(""),
        "idn-email" => build_email_pattern(INTERNATIONAL),
        "hostname" => build_hostname_pattern(""),
        "idn-hostname" => build_hostname_pattern(INTERNATIONAL),
        "ipv4" => build_ipv4_pattern(),
        "ipv6" => build_ipv6_pattern(),
        "uuid" => format!("{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}"),
        "uri" => build_uri_pattern("", false),
        "iri" => build_uri_pattern(INTERNATIONAL, false),
        "uri-reference" => build_uri_pattern("", true),
        "iri-reference" => build_uri_pattern(INTERNATIONAL, true),
        "url" => build_url_pattern(),
        "byte" => format!("({BASE64}{{4}})*({BASE64}{{2}}==|{BASE64}{{3}}=)?"),
        "regex" => regex_format::build_syntax_pattern(),
        "uri-template" => build_uri_template_pattern(),
        "json-pointer" => POINTER.into(),
        "json-pointer-uri-fragment" => format!(r"#(/([\w.!$&'()*+,;:=@-]|%{HEX}{{2}}|~[01])*)*"),
        "relative-json-pointer" => format!(r"(0|[1-9]\d*)(#|{POINTER})"),
        _ => return None,
    })
}

fn build_date_pattern() -> String {
    let multiple_of_four = "(0[48]|[2468][048]|[13579][26])";
    let days = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31";
    format!(r"(\d{{4}}-({days})|(\d\d{multiple_of_four}|({multiple_of_four}|00)00)-02-29)")
}

/// A leap second is allowed only in UTC, where it is known to end the day.
fn build_time_pattern(requires_offset: bool) -> String {
    let minute = r"([01]\d|2[0-3]):[0-5]\d";
    // Validators parse the seconds as a double, in which a longer run of nines rounds up.
    let fraction = r"(\.(9{1,14}|9{0,13}[0-8]\d*))?";
    let (offset, utc) = match requires_offset {
        true => (format!("([Zz]|[+-]{minute})"), "([Zz]|[+-]00:00)"),
        false => (r"([Zz]|[+-]([01]\d|2[0-3])(:?[0-5]\d)?)?".into(), "([Zz]|[+-]00(:?00)?)?"),
    };
    format!(r"({minute}:[0-5]\d{fraction}{offset}|23:59:60{fraction}{utc})")
}

fn build_duration_pattern() -> String {
    let time = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)";
    format!(r"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({time})?|{time}|\d+W)")
}

fn build_hostname_pattern(extra_characters: &str) -> String {
    let label =
        format!("[A-Za-z0-9{extra_characters}]([A-Za-z0-9{extra_characters}-]{{0,61}}[A-Za-z0-9{extra_characters}])?");
    format!(r"{label}(\.{label})*")
}

/// The domain needs a dot, as common validators require.
fn build_email_pattern(extra_characters: &str) -> String {
    let atom = format!("[A-Za-z0-9{extra_characters}!#$%&'*+/=?^_`{{|}}~-]+");
    let label = format!("[A-Za-z0-9{extra_characters}]+(-+[A-Za-z0-9{extra_characters}]+)*");
    format!(r"{atom}(\.{atom})*@{label}(\.{label})+")
}

fn build_ipv4_pattern() -> String {
    format!(r"({IPV4_OCTET}\.){{3}}{IPV4_OCTET}")
}

fn build_ipv6_pattern() -> String {
    let group = format!("{HEX}{{1,4}}");
    let last_two = format!("({group}:{group}|{})", build_ipv4_pattern());
    let shortened = (0..=7).map(|after: usize| {
        let head = if after == 7 { String::new() } else { format!("(({group}:){{0,{}}}{group})?", 6 - after) };
        let tail = if after < 2 { group.repeat(after) } else { format!("({group}:){{{}}}{last_two}", after - 2) };
        format!("|{head}::{tail}")
    });
    format!("(({group}:){{6}}{last_two}{})", shortened.collect::<String>())
}

/// A bare scheme is excluded, because common validators reject it.
fn build_uri_pattern(extra_characters: &str, may_be_relative: bool) -> String {
    let build_class = |punctuation: &str| format!(r"([\w.~!$&'()*+,;={extra_characters}{punctuation}-]|%{HEX}{{2}})");
    let (segment, path, tail) = (build_class(":@"), build_class(":@/"), build_class(":@/?"));
    let authority = format!(r"({}*@)?(\[{}\]|{}*)(:\d*)?", build_class(":"), build_ipv6_pattern(), build_class(""));
    let rooted = format!("//{authority}(/{path}*)?|/({segment}{path}*)?");
    let scheme = "[A-Za-z][A-Za-z0-9+.-]*:";
    let start = if may_be_relative {
        format!("({scheme})?({rooted}|)|{scheme}{segment}{path}*|{}+(/{path}*)?", build_class("@"))
    } else {
        format!("{scheme}({rooted}|{segment}{path}*)")
    };
    format!(r"({start})(\?{tail}*)?(#{tail}*)?")
}

/// An HTTP or FTP URL whose host is a public IPv4 address or a name with a top-level domain.
fn build_url_pattern() -> String {
    let user = r"[\w.~%+-]+(:[\w.~%+-]*)?@";
    let private_network = r"(10|127|169\.254|192\.168|172\.(1[6-9]|2\d|3[01]))\.";
    let (first_octet, last_octet) = (r"([1-9]\d?|1\d\d|2[01]\d|22[0-3])", r"([1-9]\d?|1\d\d|2[0-4]\d|25[0-4])");
    let address = format!(r"(?!{private_network}){first_octet}(\.{IPV4_OCTET}){{2}}\.{last_octet}");
    let letters = r"A-Za-z\xA1-\uFFFF";
    let name = format!(r"([\d{letters}]+(-[\d{letters}]+)*\.)+[{letters}]{{2,}}");
    format!(r"(https?|ftp)://({user})?({address}|{name})(:\d{{2,5}})?(/\S*)?")
}

fn build_uri_template_pattern() -> String {
    let letter = format!(r"(\w|%{HEX}{{2}})");
    let variable = format!(r"{letter}+(:[1-9]\d{{0,3}}|\*)?");
    format!(r#"([^\x00-\x20\x7F"'%<>\\^`{{|}}]|%{HEX}{{2}}|\{{[+#./;?&=,!@|]?{variable}(,{variable})*\}})*"#)
}
