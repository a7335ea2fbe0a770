//! Devices for tests, and a way to run one test on each.

use std::rc::Rc;

use super::{
    Device, Matrix, Work,
    cpu::Cpu,
    cuda::{self, Cuda},
};
use crate::{
    report::DeviceInfo,
    types::{DeviceKind, Dtype},
};

/// Three threads, so that work never divides evenly.
pub fn cpu() -> Rc<dyn Device> {
    Rc::new(Cpu::new(DeviceInfo::named(DeviceKind::Cpu, "test".into()), 3, &|_| {}).unwrap())
}

pub fn gpu() -> Rc<dyn Device> {
    Rc::new(Cuda::open(&cuda::visible().unwrap()[0]).unwrap())
}

/// A matrix of any type, row by row.
pub fn values(device: &dyn Device, matrix: &Matrix) -> Vec<Vec<f64>> {
    let wide = Matrix::new(device, [matrix.rows(), matrix.cols()], Dtype::Fp64).unwrap();
    device.run(&Work::convert(matrix, &wide)).unwrap();
    let all: Vec<f64> = device.download(&wide).unwrap().chunks(8).map(bytemuck::pod_read_unaligned).collect();
    all.chunks(wide.raw().pitch).map(|row| row[..wide.cols()].to_vec()).collect()
}

/// Makes a CPU test and a GPU test of each function that takes a device.
macro_rules! on_each_device {
    ($($test:ident),+ $(,)?) => {
        mod cpu {
            $(#[test] fn $test() { super::$test(&*crate::device::testing::cpu()) })+
        }
        mod gpu {
            $(#[test] #[ignore = "needs a GPU"] fn $test() { super::$test(&*crate::device::testing::gpu()) })+
        }
    };
}
pub(crate) use on_each_device;
