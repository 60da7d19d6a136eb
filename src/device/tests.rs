//! What every backend must do, tried on those that need no GPU.

use super::{Argument, Backend, Function, Grid, Rows, emulator::Emulator, hip::tests::stand_in};
use crate::{
    DType, Target, TensorView,
    jit::Builder,
    template::{Value, builtin},
    testing::assert_refused,
};

/// `copy` is the pack kernel for fp32.
fn exercise(backend: &dyn Backend, copy: Function) {
    let floats = |values: &[f32]| bytemuck::cast_slice::<f32, u8>(values).to_vec();
    let (source, target) = (backend.allocate(64).unwrap(), backend.allocate(64).unwrap());
    let stream = backend.create_stream().unwrap();
    let view = |address| {
        TensorView::new(backend.facts().id, address, DType::Fp32, &[2, 3], Some(&[4, 1])).unwrap()
    };
    let arguments = [
        view(source).into(),
        view(target).into(),
        1.into(),
        2.into(),
        3.into(),
        Argument::Fp32(2.0),
    ];
    let grid = Grid::new(1, 256);
    let padded = |address| Rows { address, width: 12, pitch: 16, count: 2 };

    // SAFETY: every handle and address is this backend's, and the rows lie in the allocations.
    unsafe {
        let read = |rows: Rows| {
            let mut bytes = vec![0; rows.width * rows.count];
            backend.download(stream, rows, &mut bytes).map(|()| bytes)
        };
        backend.fill(stream, Rows::one(target, 32), 0).unwrap();
        backend.upload(stream, padded(source), &floats(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0])).unwrap();
        let took =
            backend.time(stream, &mut || backend.launch(stream, copy, grid, &arguments)).unwrap();
        assert!(!took.is_zero());
        assert_eq!(
            read(Rows::one(target, 32)).unwrap(),
            floats(&[2.0, 4.0, 6.0, 0.0, 8.0, 10.0, 12.0, 0.0])
        );

        // A graph runs nothing while it is recorded, and reads its inputs when it is replayed.
        backend.fill(stream, padded(target), 0).unwrap();
        assert!(!backend.is_capturing(stream).unwrap());
        backend.begin_capture(stream).unwrap();
        assert!(backend.is_capturing(stream).unwrap());
        backend.launch(stream, copy, grid, &arguments).unwrap();
        assert_refused(read(padded(target)), "stream: ", "captures a graph");
        let graph = backend.end_capture(stream).unwrap();
        assert_eq!(read(padded(target)).unwrap(), [0; 24]);
        backend.upload(stream, Rows::one(source, 4), &floats(&[7.0])).unwrap();
        backend.replay(graph, stream).unwrap();
        backend.synchronize(stream).unwrap();
        assert_eq!(read(Rows::one(target, 8)).unwrap(), floats(&[14.0, 4.0]));

        backend.duplicate(stream, source, target, 4).unwrap();
        assert_eq!(read(Rows::one(target, 8)).unwrap(), floats(&[7.0, 4.0]));

        assert!(backend.load(b"neither code nor bitcode", "pack", 0).is_err());
        backend.destroy_graph(graph);
        backend.destroy_stream(stream);
        [source, target].into_iter().for_each(|address| backend.free(address));
    }
    assert!(backend.allocate(1 << 60).is_err());
}

fn load_copy(backend: &dyn Backend) -> Function {
    let fp32 = || Value::from(DType::Fp32);
    let bound = builtin::PACK.bind(&[("DTYPE", fp32()), ("OUT", fp32())]).unwrap();
    let built = Builder::shared().build(&bound, backend.facts().platform).unwrap();
    // SAFETY: the bytes are the compiler's.
    unsafe { backend.load(&built.entry.binary, "pack", 0).unwrap() }
}

#[test]
fn the_emulator_passes_the_device_tests() {
    for target in [Target::Sm90a, Target::Gfx942] {
        let emulator = Emulator::open(target).unwrap();
        exercise(&emulator, load_copy(&emulator));
    }
}

#[test]
fn hip_passes_the_device_tests_on_a_stand_in_runtime() {
    // The stand-in refuses work on any device but the one that owns its memory or stream.
    for (ordinal, target) in [(0, Target::Gfx942), (1, Target::Gfx950)] {
        let hip = stand_in(ordinal).unwrap();
        assert_eq!((hip.facts().platform.target, hip.facts().sms), (target, 304));
        exercise(&hip, load_copy(&hip));
    }
    assert_refused(stand_in(2).map(drop), "hip:2", "is gfx110x; the kernels are for");
    assert_refused(stand_in(3).map(drop), "there is no hip:3", "3 GPUs");
}
