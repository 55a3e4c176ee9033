//! The one description of attention.

use crate::device::{DType, Device, Tensor};

/// How the rows and columns of q, k and v divide, and which keys a query sees.
#[derive(Clone)]
pub struct Heads {
    pub samples: usize,
    pub count: usize,
    /// Heads that share one of keys and values.
    pub group: usize,
    /// A query sees no key past its own place plus this.
    pub causal_offset: Option<usize>,
    /// Each row starts with how many of that sample's keys are seen, which is at least one.
    pub lengths: Option<Tensor>,
    /// T5's, whose scores are not scaled: a whole tensor with a row for each head, and in it what is
    /// added to a score, at `key - query + queries - 1`.
    pub biases: Option<Tensor>,
    /// In which its products are taken.
    pub dtype: DType,
}

impl Heads {
    /// Every query sees every key of its sample.
    pub fn new(samples: usize, count: usize, dtype: DType) -> Self {
        Self { samples, count, group: 1, causal_offset: None, lengths: None, biases: None, dtype }
    }

    /// A query sees no later key.
    pub fn causal(self) -> Self {
        Self { causal_offset: Some(0), ..self }
    }

    pub fn with_lengths(self, device: &Device, lengths: &[usize]) -> Self {
        let rows = Vec::from_iter(lengths.iter().flat_map(|&length| [length as f32; 4]));
        Self { lengths: Some(device.upload(&rows, 4, DType::F32)), ..self }
    }

    /// The heads of keys and values.
    pub fn groups(&self) -> usize {
        self.count / self.group
    }
}

/// The gradients that the backward pass of attention reads and writes. That of the output has q's dtype, and the
/// others have the output's.
pub struct AttentionGradients<'a> {
    pub out: &'a Tensor,
    pub q: &'a Tensor,
    pub k: &'a Tensor,
    pub v: &'a Tensor,
}

/// `out = softmax(q * k' / sqrt(width)) * v` for each sample and head or, given `gradients`, its gradients.
pub struct Attention<'a> {
    pub q: &'a Tensor,
    pub k: &'a Tensor,
    pub v: &'a Tensor,
    /// What `ScaleHeads` wrote for q, k, v and the output's gradient in turn: a row for each group of heads.
    pub scales: Option<&'a Tensor>,
    pub heads: &'a Heads,
    pub out: &'a Tensor,
    /// The log of each softmax's denominator, by sample, head and query.
    pub log_sums: &'a Tensor,
    pub gradients: Option<AttentionGradients<'a>>,
}

impl Attention<'_> {
    pub fn queries(&self) -> usize {
        self.q.rows() / self.heads.samples
    }

    pub fn keys(&self) -> usize {
        self.k.rows() / self.heads.samples
    }

    pub fn head_width(&self) -> usize {
        self.q.columns() / self.heads.count
    }

    pub fn scale(&self) -> f32 {
        if self.heads.biases.is_some() { 1.0 } else { (self.head_width() as f32).sqrt().recip() }
    }

    pub fn flops_of_one_product(&self) -> u64 {
        2 * (self.q.rows() * self.q.columns()) as u64 * self.keys() as u64
    }

    /// Scores that the backward pass computes again are not counted.
    pub fn flops(&self) -> u64 {
        self.flops_of_one_product() * if self.gradients.is_some() { 4 } else { 2 }
    }
}
