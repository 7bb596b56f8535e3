//! Copies between the host and the device, at any byte. wgpu's own are of whole words.

use std::sync::atomic::Ordering::Relaxed;

use kernary_core::Result;
use kernary_core::backend::Mem;

use super::context::Download;
use super::{Job, Runtime, lock};
use crate::shader::records::WriteBytes;
use crate::wgsl;

/// A long copy goes in pieces, which bounds the staging memory.
const PIECE_BYTES: usize = 64 << 20;
/// An upload waits for the queue once this much has been staged since the last wait.
const MAX_UPLOADED_BYTES: usize = 256 << 20;
const WORD: usize = 4;

impl Runtime {
    pub fn write(&self, dst: Mem, src: &[u8]) -> Result<()> {
        self.context.require_alive()?;
        let (head, rest) = src.split_at((dst.address().wrapping_neg() as usize % WORD).min(src.len()));
        let (body, tail) = rest.split_at(rest.len() / WORD * WORD);
        for (index, piece) in body.chunks(PIECE_BYTES).enumerate() {
            if self.uploaded.fetch_add(piece.len(), Relaxed) >= MAX_UPLOADED_BYTES {
                self.synchronize()?;
            }
            let (buffer, offset) = lock(&self.heap).locate(dst.advance(head.len() + index * PIECE_BYTES))?;
            lock(&self.batch).upload(self, buffer, offset, piece)?;
        }
        self.write_in_word(dst, head)?;
        self.write_in_word(dst.advance(head.len() + body.len()), tail)
    }

    fn write_in_word(&self, dst: Mem, src: &[u8]) -> Result<()> {
        if src.is_empty() {
            return Ok(());
        }
        let pipeline = self.pipelines.standalone::<WriteBytes>(&self.context, &wgsl::WRITE_BYTES)?;
        self.enqueue(|windows| {
            let (window, offset) = windows.around(dst, src.len())?;
            let (mut mask, mut bits) = ([0; WORD], [0; WORD]);
            mask[offset % WORD..][..src.len()].fill(0xff);
            bits[offset % WORD..][..src.len()].copy_from_slice(src);
            let [mask, bits] = [mask, bits].map(u32::from_ne_bytes);
            let params = bytemuck::bytes_of(&WriteBytes { word: (offset / WORD) as u32, mask, bits }).into();
            let storage = windows.bind(&pipeline, &[window])?;
            Ok(vec![Job { pipeline, storage, params, grid: [1, 1], may_fault: false }])
        })
    }

    pub fn read(&self, src: Mem, dst: &mut [u8]) -> Result<()> {
        for (index, piece) in dst.chunks_mut(PIECE_BYTES).enumerate() {
            let (buffer, offset) = lock(&self.heap).locate(src.advance(index * PIECE_BYTES))?;
            let lead = offset as usize % WORD;
            let download =
                self.download(buffer, offset - lead as u64, (lead + piece.len()).next_multiple_of(WORD))?;
            download.read(&self.context, |bytes| piece.copy_from_slice(&bytes[lead..][..piece.len()]))?;
        }
        self.synchronize()
    }

    pub(super) fn download(&self, from: wgpu::Buffer, offset: u64, bytes: usize) -> Result<Download> {
        let staging = self.context.buffer(bytes, Download::USAGE)?;
        let (to, mut batch) = (staging.clone(), lock(&self.batch));
        batch.encode(self, move |encoder| {
            encoder.copy_buffer_to_buffer(&from, offset, &to, 0, bytes as u64)
        })?;
        batch.submit(self)?;
        Download::start(&self.context, staging)
    }
}
