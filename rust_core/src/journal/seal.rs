//! Ed25519 signatures. A seal signs a run's head and the range of events that one flush stored, so the
//! seals of a run tile it and a missing one leaves a gap.

use base64::Engine;
use ed25519_dalek::pkcs8::spki::der::pem::LineEnding;
use ed25519_dalek::pkcs8::{
    DecodePrivateKey, DecodePublicKey, EncodePrivateKey, EncodePublicKey, KeypairBytes,
};
use ed25519_dalek::{Signature, Signer as _, SigningKey, VerifyingKey};
use serde::{Deserialize, Serialize};

use super::{BASE64, Error, Result, decoded, random};

type Sign = dyn Fn(&[u8]) -> Result<Signature> + Send + Sync;

pub struct Signer {
    key: String,
    sign: Box<Sign>,
}

impl Signer {
    pub fn from_pem(pem: &str) -> Result<Signer> {
        let private = SigningKey::from_pkcs8_pem(pem).map_err(|_| {
            Error::Usage("not an unencrypted Ed25519 private key in PEM; `pyharness keygen` makes one".into())
        })?;
        let key = BASE64.encode(private.verifying_key());
        Ok(Signer { key, sign: Box::new(move |message| Ok(private.sign(message))) })
    }

    /// A signer whose key is elsewhere. Each signature is checked, since a bad one would be kept for good.
    pub fn external(
        public_pem: &str,
        sign: impl Fn(&[u8]) -> Result<Vec<u8>> + Send + Sync + 'static,
    ) -> Result<Signer> {
        let public = public_key(public_pem)?;
        let checked = move |message: &[u8]| {
            let signature = Signature::from_slice(&sign(message)?).ok();
            signature.filter(|signature| public.verify_strict(message, signature).is_ok()).ok_or_else(|| {
                Error::Store("the signer's answer is not an Ed25519 signature by its public_key".into())
            })
        };
        Ok(Signer { key: BASE64.encode(public), sign: Box::new(checked) })
    }

    /// The public key and the signature, in base64.
    pub fn sign(&self, message: &[u8]) -> Result<(String, String)> {
        Ok((self.key.clone(), BASE64.encode((self.sign)(message)?.to_bytes())))
    }

    /// The line that seals events `from..to` of a run.
    pub fn seal(&self, run: &str, from: u64, to: u64, head: &str) -> Result<String> {
        let (key, signature) = self.sign(message(run, from, to, head).as_bytes())?;
        Ok(serde_json::to_string(&Seal { seal: (from, to), key, signature }).expect("a seal is plain data"))
    }
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Seal {
    pub seal: (u64, u64),
    pub key: String,
    pub signature: String,
}

pub fn message(run: &str, from: u64, to: u64, head: &str) -> String {
    format!("pyharness-seal/1 {run} {from} {to} {head}")
}

/// The keys that an auditor trusts. With none, a signature need only match the key that it names.
#[derive(Clone, Default)]
pub struct Trust(pub Vec<VerifyingKey>);

impl Trust {
    pub fn check(&self, key: &str, signature: &str, message: &[u8]) -> std::result::Result<(), String> {
        let public = decoded(key).and_then(|bytes| match self.0.is_empty() {
            true => VerifyingKey::from_bytes(&bytes).ok(),
            false => self.0.iter().find(|trusted| trusted.as_bytes() == &bytes).copied(),
        });
        let public = public.ok_or_else(|| format!("is by a key that was not supplied ({key})"))?;
        decoded(signature)
            .and_then(|bytes| public.verify_strict(message, &Signature::from_bytes(&bytes)).ok())
            .ok_or_else(|| "does not match what it signs".into())
    }
}

pub fn public_key(pem: &str) -> Result<VerifyingKey> {
    VerifyingKey::from_public_key_pem(pem).map_err(|_| {
        Error::Usage("not an Ed25519 public key in PEM, such as the .pub file of `pyharness keygen`".into())
    })
}

/// A new private key and its public key, in PEM.
pub fn generate() -> Result<(String, String)> {
    let mut secret_key = [0; 32];
    random(&mut secret_key)?;
    // OpenSSL 3.0 reads only the PKCS #8 form that leaves the public key out.
    let private = KeypairBytes { secret_key, public_key: None }.to_pkcs8_pem(LineEnding::LF);
    let public = SigningKey::from_bytes(&secret_key).verifying_key().to_public_key_pem(LineEnding::LF);
    Ok((private.expect("any key encodes").to_string(), public.expect("any key encodes")))
}
