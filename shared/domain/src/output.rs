//! A task's output: chunks that add up to artifacts.

use std::collections::BTreeMap;

use protocol::{Artifact, ArtifactUpdate, Content, Part};

/// The id of the artifact that holds an agent's text.
pub const ANSWER: &str = "answer";

/// More of an artifact, or its replacement.
#[derive(Clone, Debug, PartialEq)]
pub struct Chunk {
    pub artifact: Artifact,
    /// It continues the artifact. Otherwise it replaces it.
    pub append: bool,
    /// The artifact is complete with it.
    pub last: bool,
    /// It may not have been written for the caller, like a graph's inner model calls. A later
    /// chunk that is not inner says that the artifact, as it then stands, is the caller's.
    pub inner: bool,
}

impl From<ArtifactUpdate> for Chunk {
    fn from(ArtifactUpdate { artifact, append, last_chunk, .. }: ArtifactUpdate) -> Self {
        Self { artifact, append, last: last_chunk, inner: false }
    }
}

impl Chunk {
    /// The next piece of the answer.
    pub fn text(text: impl Into<String>) -> Self {
        Self { append: true, last: false, ..Self::answer(vec![Part::text(text)]) }
    }

    /// The whole answer, in place of any pieces.
    pub fn answer(parts: Vec<Part>) -> Self {
        let artifact = Artifact { artifact_id: ANSWER.to_owned(), parts, ..Artifact::default() };
        Self { artifact, append: false, last: true, inner: false }
    }

    /// Says that an artifact is complete as it stands.
    pub(crate) fn end_of(artifact_id: String) -> Self {
        let mut chunk = Self { last: true, ..Self::text("") };
        chunk.artifact.artifact_id = artifact_id;
        chunk
    }

    pub(crate) fn adds_nothing(&self) -> bool {
        self.append && self.artifact.is_blank() && self.artifact.label_size() == 0
    }

    /// Takes in `next` if that continues this chunk.
    pub fn absorb(&mut self, next: &Self) -> bool {
        let continues = next.append && next.artifact.artifact_id == self.artifact.artifact_id;
        if continues {
            append(&mut self.artifact, &next.artifact);
            (self.last, self.inner) = (next.last, next.inner);
        }
        continues
    }
}

/// The artifacts that chunks add up to, in the order of their first chunks.
#[derive(Default)]
pub struct Assembly {
    /// Each artifact as one chunk, with the marks of its newest.
    pub(crate) wholes: Vec<Chunk>,
    places: BTreeMap<String, usize>,
    pub(crate) parts: usize,
}

impl Assembly {
    pub(crate) fn of<'a>(chunks: impl IntoIterator<Item = &'a Chunk>) -> Self {
        let mut assembly = Self::default();
        chunks.into_iter().for_each(|chunk| assembly.add(chunk));
        assembly
    }

    pub(crate) fn get(&self, id: &str) -> Option<&Chunk> {
        self.places.get(id).map(|place| &self.wholes[*place])
    }

    pub fn add(&mut self, chunk: &Chunk) {
        let id = &chunk.artifact.artifact_id;
        let Some(whole) = self.places.get(id).map(|place| &mut self.wholes[*place]) else {
            self.parts += chunk.artifact.parts.len();
            self.places.insert(id.clone(), self.wholes.len());
            return self.wholes.push(chunk.clone());
        };
        self.parts -= whole.artifact.parts.len();
        if !whole.absorb(chunk) {
            *whole = chunk.clone();
        }
        self.parts += whole.artifact.parts.len();
    }

    pub fn into_artifacts(self) -> Vec<Artifact> {
        self.wholes.into_iter().map(|whole| whole.artifact).collect()
    }
}

fn append(artifact: &mut Artifact, more: &Artifact) {
    extend(&mut artifact.parts, &more.parts);
    artifact.name = more.name.clone().or(artifact.name.take());
    artifact.description = more.description.clone().or(artifact.description.take());
    artifact.metadata.extend(more.metadata.clone());
}

/// Text that arrives in pieces reads back as one part.
pub(crate) fn extend(parts: &mut Vec<Part>, more: &[Part]) {
    let joint = more.first().and_then(Part::as_bare_text);
    let has_begun = !parts.is_empty();
    let end = parts.last_mut().filter(|part| part.as_bare_text().is_some());
    let joined = match (end, joint) {
        (Some(Part { content: Content::Text(text), .. }), Some(joint)) => {
            text.push_str(joint);
            1
        }
        // An empty piece only marks the end.
        (None, Some("")) if has_begun => 1,
        _ => 0,
    };
    parts.extend_from_slice(&more[joined..]);
}
