//! Findings about parts that are slow.

use serde::Serialize;

use super::{Evidence, FindingCode, Grade, Part, Wording};

#[derive(Serialize)]
pub struct Speed {
    #[serde(skip)]
    pub code: FindingCode,
    #[serde(skip)]
    pub grade: Grade,
    #[serde(skip)]
    pub part: Part,
    #[serde(skip)]
    pub cause: String,
    #[serde(skip)]
    pub action: String,
}

impl Evidence for Speed {
    fn wording(&self) -> Wording {
        self.grade.words(self.code, self.part, &self.cause, &self.action)
    }
}
