//! The engine's two ports for signatures, on `jsonwebtoken`.

mod sign;
mod verify;

pub use sign::Es256Signer;
pub use verify::StrictVerifier;
