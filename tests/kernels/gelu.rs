use tramline::kernels::{Gelu, InstructionSet, Output};

use crate::run_operation;

#[test]
fn gelu_matches_its_definition() {
    let (row_count, column_count) = (5, 48);
    let mut inputs: Vec<f32> = (0..row_count * column_count).map(|index| (index as f32 - 120.0) / 15.0).collect();
    inputs[..4].copy_from_slice(&[-1e4, -100.0, 100.0, 1e4]);
    let (address, length) = (inputs.as_mut_ptr().expose_provenance(), inputs.len());
    for instructions in InstructionSet::available() {
        let results = run_operation(instructions, 2, length, |worker, output| {
            // SAFETY: the operation only reads `inputs`.
            let input = unsafe { Output::new(std::ptr::with_exposed_provenance_mut(address), length) };
            Gelu { input, output, row_count, column_count }.run(worker);
        });
        for (x, result) in inputs.iter().map(|&x| f64::from(x)).zip(results) {
            let argument = (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044_715 * x.powi(3));
            let expected = 0.5 * x * (1.0 + argument.tanh());
            assert!((f64::from(result) - expected).abs() < 1e-5 * x.abs().max(1.0), "gelu({x}) is {result}");
        }
    }
}
