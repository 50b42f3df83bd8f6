//! A snapshot of the kernels that an H100 gets, so that no choice changes unnoticed.

use moeloom_core::DType;

use super::{
    super::product::{Groups, Output},
    *,
};

fn stack(extents: [usize; 3]) -> Stack {
    Stack { address: 256, extents, strides: [extents[0], extents[0] * extents[1]] }
}

/// The router's, SwiGLU's, down's and `gate_up`'s gradient's product.
fn layer_products([hidden, width, experts, top_k]: [usize; 4], tokens: usize) -> [Product; 4] {
    let rows = tokens * top_k;
    let packed = Groups { offsets: 256, count: experts, rows, uniform_rows: rows, row_tokens: 0 };
    let gathered = Groups { row_tokens: 256, ..packed };
    let dense = Groups { offsets: 0, count: 1, rows: tokens, uniform_rows: tokens, row_tokens: 0 };
    let product = |form, groups, kind: Epilogue, features| {
        let stored = if kind.writes_f32() { DType::F32 } else { DType::BF16 };
        let output = Output::new(kind, stack([features, rows, 1]), stored, features);
        Product { dtype: DType::BF16, form, groups, features, output }
    };
    let projection = |groups: Groups, kind, depth, features| {
        let (input, weights) =
            (stack([depth, groups.rows, 1]), [stack([depth, features, groups.count]); 2]);
        product(
            Form::Projection { input, weights, transposed: false, depths: [depth, 0] },
            groups,
            kind,
            features,
        )
    };
    let (left, right) = (stack([2 * width, rows, 1]), stack([hidden, tokens, 1]));
    [
        projection(dense, Epilogue::StoreF32, hidden, experts),
        projection(gathered, Epilogue::SwiGlu, hidden, width),
        projection(packed, Epilogue::Store, width, hidden),
        product(
            Form::Gradient { left, right, gathers_right: true },
            gathered,
            Epilogue::Store,
            hidden,
        ),
    ]
}

fn describe(kernel: Kernel) -> String {
    match kernel {
        Kernel::Portable => "portable".into(),
        Kernel::Thin([rows, features]) => format!("thin {rows}x{features}"),
        Kernel::Hopper(tile) => {
            let traits = [
                (tile.paired, " pair"),
                (tile.reads_weights_once, " once"),
                (tile.wave_patience > 0, " waves"),
            ];
            let traits: String =
                traits.iter().filter(|(holds, _)| *holds).map(|(_, name)| *name).collect();
            format!("{}x{}{traits}", tile.features, tile.rows)
        }
    }
}

#[test]
fn choices_on_an_h100() {
    let mut table = String::from("H, I, E, k, tokens: router | swiglu | down | weight gradient\n");
    for shape in [[2048, 512, 256, 8], [1024, 512, 32, 8], [4096, 14336, 8, 2], [5120, 3420, 16, 4]]
    {
        for tokens in [17, 512, 4096, 16384] {
            let kernels = layer_products(shape, tokens)
                .map(|product| describe(choose(&product, true, 132, GemmPath::Auto)));
            table += &format!("{shape:?} {tokens}: {}\n", kernels.join(" | "));
        }
    }
    insta::assert_snapshot!(table);
}

#[test]
fn other_cards_never_get_the_hopper_kernel() {
    for product in layer_products([2048, 512, 256, 8], 16384) {
        let forced = GemmPath::Hopper { features: 128, rows: 64 };
        assert_eq!(choose(&product, false, 108, GemmPath::Auto), Kernel::Portable);
        assert_eq!(choose(&product, false, 108, forced), Kernel::Portable);
    }
}
