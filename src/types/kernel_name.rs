//! Short names for other programs' kernels.

/// A C++ kernel's own name, without its namespaces, template arguments or parameters, in at most `most` characters.
/// A very short name keeps its template arguments, since some libraries put the real name there.
pub fn kernel_name(name: &str, most: usize) -> String {
    let plain = name
        .trim_start_matches("void ")
        .replace("<unnamed>::", "")
        .replace("unnamed>::", "")
        .replace("(anonymous namespace)::", "");
    let (path, rest) = plain.split_at(plain.find(['<', '(']).unwrap_or(plain.len()));
    let own = path.rsplit("::").next().unwrap_or(path);
    let text = if own.len() < 8 && rest.starts_with('<') { format!("{own}{rest}") } else { own.to_owned() };
    let mut short: String = text.chars().filter(|c| !c.is_control()).take(most).collect();
    if text.chars().count() > most {
        short.pop();
        short.push('…');
    }
    short
}
