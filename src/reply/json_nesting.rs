/// How deeply a JSON text is nested. It is a cheap test for where a value cannot end.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct JsonNesting {
    depth: u32,
    is_in_string: bool,
    is_escaped: bool,
}

impl JsonNesting {
    pub fn step(self, byte: u8) -> Self {
        match byte {
            _ if self.is_escaped => Self { is_escaped: false, ..self },
            b'"' => Self { is_in_string: !self.is_in_string, ..self },
            _ if self.is_in_string => Self { is_escaped: byte == b'\\', ..self },
            b'{' | b'[' => Self { depth: self.depth + 1, ..self },
            b'}' | b']' => Self { depth: self.depth.saturating_sub(1), ..self },
            _ => self,
        }
    }

    pub fn step_text(self, text: &[u8]) -> Self {
        text.iter().copied().fold(self, Self::step)
    }

    /// Whether the text ends inside a container and outside a string.
    pub fn is_in_structure(self) -> bool {
        self.depth > 0 && !self.is_in_string
    }

    /// Whether the text ends in the outermost container, and outside a string.
    pub fn is_in_root(self) -> bool {
        self.depth == 1 && !self.is_in_string
    }

    pub fn is_in_string(self) -> bool {
        self.is_in_string
    }

    pub fn is_closed(self) -> bool {
        self.depth == 0 && !self.is_in_string
    }
}
