//! Short names for other programs' kernels.

const GENERIC: [&str; 2] = ["elementwise_kernel", "reduce_kernel"];

/// A C++ kernel's own name, without its namespaces, template arguments or parameters, in at most `most` characters.
/// A very short name keeps its template arguments, since some libraries put the real name there. PyTorch's generic
/// kernels get the operation that they apply.
pub fn kernel_name(name: &str, most: usize) -> String {
    let plain = name
        .trim_start_matches("void ")
        .replace("<unnamed>::", "")
        .replace("unnamed>::", "")
        .replace("(anonymous namespace)::", "");
    let (path, rest) = plain.split_at(plain.find(['<', '(']).unwrap_or(plain.len()));
    let own = path.rsplit("::").next().unwrap_or(path);
    let text = match operation(rest) {
        Some(operation)
            if path.starts_with("at::native::") && GENERIC.iter().any(|end| own.ends_with(end)) =>
        {
            format!("{own}<{operation}>")
        }
        _ if own.len() < 8 && rest.starts_with('<') => format!("{own}{rest}"),
        _ => own.to_owned(),
    };
    let mut short: String = text.chars().filter(|c| !c.is_control()).take(most).collect();
    if text.chars().count() > most {
        short.pop();
        short.push('…');
    }
    short
}

/// The first word of PyTorch's template arguments that names an operation and no wrapper.
fn operation(arguments: &str) -> Option<&str> {
    let mut words = arguments.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    words.find(|word| {
        let is_wrapper = word.starts_with("gpu_kernel") || word.ends_with("naryFunctor");
        !is_wrapper && ["Functor", "_functor", "_kernel", "Ops"].iter().any(|part| word.contains(part))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_generic_kernel_is_named_by_its_operation() {
        let name = "void at::native::elementwise_kernel<128, 4, at::native::gpu_kernel_impl_nocast<at::native::BinaryFunctor<\
            float, float, float, at::native::binary_internal::MulFunctor<float> > >(at::TensorIteratorBase&)>(int)";
        assert_eq!(kernel_name(name, 60), "elementwise_kernel<MulFunctor>");
        assert_eq!(
            kernel_name("void flash::flash_fwd_kernel<Flash_fwd_kernel_traits<128>>(Params)", 60),
            "flash_fwd_kernel"
        );
    }
}
